"""TensorBoard, W&B, MLflow and Prometheus, each read back with its own library."""

import json
import os
import signal
import sqlite3
import struct
import urllib.error
import urllib.request
from contextlib import closing, suppress

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.projects import DIGITS, wait_for

TOKEN = "a-long-enough-secret"
GATED = DIGITS.replace(
    "    return",
    "    while kwargs['trainer_state'].global_step == 3 and not __import__('os').path.exists('go'):\n"
    "        __import__('time').sleep(0.05)\n    return",
)


def from_tensorboard(project):
    """Event by event, since TensorBoard's own viewer would hide a repeated step."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    events = (
        event for file in project.run_dir.glob("tensorboard/*") for event in LegacyEventFileLoader(str(file)).Load()
    )
    return [
        {"step": e.step} | {scalar.tag: scalar.simple_value for scalar in e.summary.value}
        for e in events
        if e.summary.value
    ]


def scrape(service, token=TOKEN):
    request = urllib.request.Request(service["metrics"], headers={"Authorization": f"Bearer {token}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def interrupt_and_finish(project, launcher):
    os.kill(project.services("buffer")[0]["pid"], signal.SIGKILL)
    project.write("go", "")
    return project.finish(launcher)


def test_the_step_ahead_run_is_in_tensorboard_once_and_every_service_can_be_scraped(project, monkeypatch):
    monkeypatch.setenv("TERCET_TOKEN", TOKEN)
    project.write("rewards.py", GATED)
    project.set(steps=4, sync={"interval": 2, "offset": 1}, algorithm={"kl_loss": 0.1, "kl_penalty": 0.1})
    launcher = project.start("monitor.prometheus=true")
    wait_for(lambda: len(from_tensorboard(project)) == 3, "three steps in TensorBoard")

    found = {
        name: [scrape(service) for service in project.services(name)]
        for name in ("buffer", "trainer", "explorer", "worker")
    }
    assert all(scraped["process_resident_memory_bytes",] > 1e7 for service in found.values() for scraped in service)
    assert found["buffer"][0]["tercet_buffer_groups_total",] == 6 and found["trainer"][0]["tercet_trainer_step",] == 3
    assert found["explorer"][0]["tercet_explorer_tokens_total",] >= sum(
        line["rollout/tokens"] for line in project.metrics()
    )
    assert sum(scraped.get(("tercet_worker_assignments_total", "sent"), 0) for scraped in found["worker"]) == 6
    wait_for(lambda: scrape(project.services("buffer")[0]).get(("tercet_figure", "step")) == 3, "the figures")
    with pytest.raises(urllib.error.HTTPError, match="401"):
        scrape(project.services("trainer")[0], token="wrong")

    interrupt_and_finish(project, launcher)
    steps = from_tensorboard(project)
    assert (
        [logged["step"] for logged in steps] == [1, 2, 3, 4] and steps[3]["actor/kl"] > 0 and steps[3]["advantage/kl"]
    )
    for logged, line in zip(steps, project.metrics(), strict=True):
        assert logged == pytest.approx({key: value for key, value in line.items() if key != "time/end"}, rel=1e-6)
        assert {
            "rollout/reward",
            "rollout/length",
            "actor/kl",
            "advantage/kl",
            "time/step",
            "time/rollout",
        } <= logged.keys()


def from_wandb(project):
    """Its file is blocks of 32 KiB, in which each record, or part of one, has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = project.run_dir.glob("wandb/offline-run-*/*.wandb")
    data, place, parts = file.read_bytes(), 7, b""
    while place + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, place)
        parts, place = parts + data[place + 7 : place + 7 + length], place + 7 + length
        place += left if (left := -place % 32768) < 7 else 0
        if kind in (1, 4):  # whole, or the last part
            history, parts = Record.FromString(parts).history, b""
            if history.item:
                yield {entry.key or entry.nested_key[0]: json.loads(entry.value_json) for entry in history.item}


def has_step_in_mlflow(project, step):
    """Not through its client, which would set the database up beside the buffer."""
    with suppress(sqlite3.Error), closing(sqlite3.connect(project.run_dir / "mlflow/mlflow.db")) as db:
        return db.execute("SELECT 1 FROM metrics WHERE step = ?", [step]).fetchone()


@pytest.mark.slow
def test_wandb_and_mlflow_get_each_step_once_across_a_crash(project, monkeypatch, tmp_path):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    from mlflow import MlflowClient

    project.write("rewards.py", GATED)
    project.set(steps=5, monitor={"backends": ["wandb", "mlflow"]}, eval={"path": "test.jsonl"})
    launcher = project.start()
    project.wait_for_step(3)
    wait_for(lambda: has_step_in_mlflow(project, 3), "MLflow to catch up")
    assert "monitor failed" not in interrupt_and_finish(project, launcher)

    expected = [(line["step"], line["rollout/reward"]) for line in project.metrics()[1:]]
    assert [
        (logged["_step"], logged["rollout/reward"]) for logged in from_wandb(project) if logged["_step"]
    ] == expected
    client = MlflowClient(f"sqlite:///{project.run_dir}/mlflow/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("tercet").experiment_id])
    history = client.get_metric_history(run.info.run_id, "rollout/reward")
    assert sorted((logged.step, logged.value) for logged in history) == expected
    assert run.info.status == "FINISHED" and "eval/pass_at_1" in run.data.metrics


@pytest.mark.slow
def test_a_broken_monitor_and_a_sign_of_trouble_are_shown_in_the_terminal_and_stop_nothing(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://")
    project.write("rewards.py", "def score(completions, **_): return [1] * len(completions)")
    output = project.run("monitor.backends=[mlflow]", "steps=7")
    assert "warning: The mlflow monitor failed" in output and output.count("100% of groups have no signal") == 1
