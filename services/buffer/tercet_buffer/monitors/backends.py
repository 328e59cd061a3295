"""Where steps' figures are copied to. Each is opened anew after a restart, and says which step it needs next."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from prometheus_client import Gauge

from tercet import run_folder
from tercet.config import Config

Figures = dict[str, float]

_FIGURES = Gauge("tercet_figure", "The latest value of each key in metrics.jsonl", ["key"])


class Backend(Protocol):
    next_step: int

    def write(self, step: int, figures: Figures) -> None: ...

    def close(self, failed: bool) -> None: ...


class Prometheus:
    def __init__(self, config: Config) -> None:
        self.next_step = 0

    def write(self, step: int, figures: Figures) -> None:
        for key, value in (figures | {"step": step}).items():
            _FIGURES.labels(key).set(value)

    def close(self, failed: bool) -> None: ...


class TensorBoard:
    """Its folder is written anew each time, so that no step is there twice."""

    def __init__(self, config: Config) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = _emptied(config.run_dir / "tensorboard")
        self._file = (folder / f"events.out.tfevents.{time.time_ns()}.tercet").open("wb", buffering=0)
        self._event, self._records, self.next_step = Event, RecordWriter(self._file), 0
        self._add(file_version="brain.Event:2")
        self._add(session_log=SessionLog(status=SessionLog.START))  # a TensorBoard that is open forgets the old file

    def write(self, step: int, figures: Figures) -> None:
        values = [{"tag": key, "simple_value": value} for key, value in figures.items() if key != "time/end"]
        self._add(figures.get("time/end"), step=step, summary={"value": values})

    def close(self, failed: bool) -> None:
        self._file.close()

    def _add(self, when: float | None = None, **fields: Any) -> None:
        self._records.write(self._event(wall_time=when or time.time(), **fields).SerializeToString())


class WeightsAndBiases:
    def __init__(self, config: Config) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        folder, is_offline = config.run_dir / "wandb", os.environ.get("WANDB_MODE") in ("offline", "dryrun")
        if is_offline:  # which cannot be resumed
            _emptied(folder)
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

    def write(self, step: int, figures: Figures) -> None:
        self._run.log(figures, step=step, commit=True)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class MLflow:
    def __init__(self, config: Config) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient

        own = config.run_dir / "mlflow"
        if not (uri := os.environ.get("MLFLOW_TRACKING_URI")):
            own.mkdir(exist_ok=True)
        self._client = client = MlflowClient(uri or f"sqlite:///{own}/mlflow.db")
        known = client.get_experiment_by_name(config.monitor.project)
        artifacts = None if uri else str(own)
        experiment = known.experiment_id if known else client.create_experiment(config.monitor.project, artifacts)
        runs = client.search_runs([experiment], f"tags.tercet_run = '{_run_id(config)}'")
        name, tags = config.monitor.name or config.run_dir.name, {"tercet_run": _run_id(config)}
        run = runs[0] if runs else client.create_run(experiment, tags=tags, run_name=name)
        self._id, self.next_step = run.info.run_id, int(run.data.metrics.get("step", -1)) + 1
        client.update_run(self._id, "RUNNING")

    def write(self, step: int, figures: Figures) -> None:
        from mlflow.entities import Metric

        when = int(1000 * figures.get("time/end", 0))  # the same in a repeat, which the store then takes for the same
        named = {key.replace("@", "_at_"): value for key, value in figures.items()} | {"step": step}
        allowed = ("".join(c if c.isalnum() or c in "_-./" else "_" for c in key)[:250] for key in named)
        self._client.log_batch(
            self._id, [Metric(*pair, when, step) for pair in zip(allowed, named.values(), strict=True)]
        )

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


BACKENDS: dict[str, Callable[[Config], Backend]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "mlflow": MLflow,
}


def _emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


def _run_id(config: Config) -> str:
    return (config.run_dir / run_folder.LEDGER_ID).read_text()


def _settings(config: Config) -> dict[str, Any]:
    """Without what may hold a password or a key."""
    sections = config.model_dump(mode="json", include={"seed", "steps", "algorithm", "optimizer", "sync"})
    return sections | {"model": config.model.path, "samples": config.rollout.samples, "tasks": config.tasks.per_step}
