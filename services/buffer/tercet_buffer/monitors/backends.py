"""Where steps' metrics are copied to. Each is opened anew after a restart, and says which step it needs next."""

import os
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from prometheus_client import Gauge

from tercet import run_folder
from tercet.config import Config

_LATEST = Gauge("tercet_figure", "The latest value of each key in metrics.jsonl", ["key"])
_MAX_MLFLOW_KEY = 250


class Backend(Protocol):
    next_step: int  # the first that it does not have

    def write(self, step: int, metrics: dict[str, float]) -> None: ...

    def close(self, failed: bool) -> None: ...


class Prometheus:
    def __init__(self, config: Config) -> None:
        self.next_step = 0

    def write(self, step: int, metrics: dict[str, float]) -> None:
        for key, value in (metrics | {"step": step}).items():
            _LATEST.labels(key).set(value)

    def close(self, failed: bool) -> None: ...


class TensorBoard:
    """Writes event files. Its folder is written anew each time, so that no step is there twice."""

    def __init__(self, config: Config) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = _emptied(config.run_dir / "tensorboard")
        self._file = (folder / f"events.out.tfevents.{time.time_ns()}.tercet").open("wb", buffering=0)
        self._event_class = Event
        self._records = RecordWriter(self._file)
        self.next_step = 0
        self._add(file_version="brain.Event:2")
        self._add(session_log=SessionLog(status=SessionLog.START))  # a TensorBoard that is open forgets the old file

    def write(self, step: int, metrics: dict[str, float]) -> None:
        values = [{"tag": key, "simple_value": value} for key, value in metrics.items() if key != "time/end"]
        self._add(metrics.get("time/end"), step=step, summary={"value": values})

    def close(self, failed: bool) -> None:
        self._file.close()

    def _add(self, when: float | None = None, **fields: Any) -> None:
        self._records.write(self._event_class(wall_time=when or time.time(), **fields).SerializeToString())


class WeightsAndBiases:
    def __init__(self, config: Config) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        is_offline = os.environ.get("WANDB_MODE") in ("offline", "dryrun")
        if is_offline:  # such a run cannot be resumed, so it is written anew
            _emptied(config.run_dir / "wandb")
        self._run = wandb.init(
            project=config.monitor.project,
            name=config.monitor.name or config.run_dir.name,
            id=_run_id(config),
            resume=None if is_offline else "allow",
            dir=config.run_dir,
            config=_settings(config),
            settings=wandb.Settings(console="off", silent=True),
        )
        self.next_step = self._run.step

    def write(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log(metrics, step=step, commit=True)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class MLflow:
    def __init__(self, config: Config) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient

        uri, artifacts = os.environ.get("MLFLOW_TRACKING_URI"), None
        if not uri:
            folder = config.run_dir / "mlflow"
            folder.mkdir(exist_ok=True)
            uri, artifacts = f"sqlite:///{folder}/mlflow.db", str(folder)
        self._client = client = MlflowClient(uri)
        known = client.get_experiment_by_name(config.monitor.project)
        experiment = known.experiment_id if known else client.create_experiment(config.monitor.project, artifacts)
        earlier = client.search_runs([experiment], f"tags.tercet_run = '{_run_id(config)}'")
        if earlier:
            run = earlier[0]
        else:
            name = config.monitor.name or config.run_dir.name
            run = client.create_run(experiment, tags={"tercet_run": _run_id(config)}, run_name=name)
        self._id = run.info.run_id
        self.next_step = int(run.data.metrics.get("step", -1)) + 1
        client.update_run(self._id, "RUNNING")

    def write(self, step: int, metrics: dict[str, float]) -> None:
        from mlflow.entities import Metric

        # The step's own time, so that MLflow takes a step that is written again for the same one.
        when_ms = int(1000 * metrics.get("time/end", 0))
        batch = [Metric(_mlflow_key(key), value, when_ms, step) for key, value in (metrics | {"step": step}).items()]
        self._client.log_batch(self._id, batch)

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


BACKENDS: dict[str, Callable[[Config], Backend]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "mlflow": MLflow,
}


def _mlflow_key(key: str) -> str:
    """A metric's name, in the characters that MLflow allows."""
    return re.sub(r"[^\w./-]", "_", key.replace("@", "_at_"))[:_MAX_MLFLOW_KEY]


def _emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


def _run_id(config: Config) -> str:
    return (config.run_dir / run_folder.LEDGER_ID).read_text()


def _settings(config: Config) -> dict[str, Any]:
    """The settings to show beside the metrics, without any that may hold a password or a key."""
    sections = config.model_dump(mode="json", include={"seed", "steps", "algorithm", "optimizer", "sync"})
    return sections | {"model": config.model.path, "samples": config.rollout.samples, "tasks": config.tasks.per_step}
