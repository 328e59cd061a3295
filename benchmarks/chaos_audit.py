"""Check a finished run's ledger: nothing lost, nothing trained twice."""

import hashlib
import json
import sys
import warnings
from collections import Counter
from contextlib import closing
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from tercet import run_folder
from tercet.config import Config, load_saved_config
from tercet.records import wire
from tercet.schedule import Schedule
from tercet.weights import folders
from tercet_buffer.db import schema
from tercet_buffer.db.store import Store
from tercet_buffer.run import assignments, snapshots
from tercet_buffer.run.tasksets import TaskSets
from tercet_buffer.tables import stored


def audit(run_dir: Path) -> str:
    """Exits with the first broken promise, or returns a summary."""
    config = load_saved_config(run_dir)
    assert isinstance(config, Config)
    tasks = TaskSets(config)
    schedule, trained = Schedule(config, tasks.steps), Counter[str]()

    def require(holds: object, broken: str) -> None:
        if not holds:
            sys.exit(f"{run_dir.name}: {broken}")

    with closing(Store(config)) as store, store.reading() as db:
        require(db.execute(schema.run.select()).one().state == "finished", "the run is not finished")
        require(not db.execute(schema.dead_letters.select()).all(), "there are dead letters")
        for step in range(1, tasks.steps + 1):
            members = stored.batch_members(db, stored.TRAINER, step)
            require(len(members) == len(tasks.train_indices(step)), f"batch {step} is short")
            trained.update(name for _, name in members)
            for serial, name in members:
                (version,) = {
                    experience.version or 0
                    for experience in wire.decode_group(stored.load_payload(db, serial)).experiences
                }
                fresh = 0 <= step - 1 - version <= config.sync.max_staleness
                require(
                    fresh if config.is_async else version == schedule.version_for(step), f"{name} has version {version}"
                )
        for row in db.execute(schema.assignments.select().filter_by(table_name="train")):
            name = assignments.name(row.step, row.slot)
            require(
                trained[name] + (row.reason == "stale") == 1, f"{name} is in {trained[name]} batches ({row.reason})"
            )
        stale = assignments.drops(db).get("stale", 0)
        updates = _optimizer_steps(run_dir / snapshots.checkpoints(db)[0].folder)

    require(updates == tasks.steps, f"the optimiser made {updates} updates for {tasks.steps} batches")
    lines = [json.loads(line) for line in (run_dir / run_folder.METRICS).read_text().splitlines()]
    require([line["step"] for line in lines] == list(range(tasks.steps + 1)), "metrics.jsonl skips or repeats a step")
    require(
        all(("eval/reward" in line) == schedule.evaluates(line["step"]) for line in lines), "an evaluation is missing"
    )
    folders.verify(run_dir / run_folder.FINAL)
    return f"{trained.total()} groups trained once each, {stale} dropped as stale, none lost"


def fingerprint(run_dir: Path) -> dict[str, str]:
    batches = hashlib.sha256()
    with closing(Store(load_saved_config(run_dir))) as store, store.reading() as db:
        for step in range(1, stored.last_batch(db, stored.TRAINER) + 1):
            for serial, _ in stored.batch_members(db, stored.TRAINER, step):
                batches.update(stored.load_payload(db, serial))
    weights = hashlib.sha256((run_dir / run_folder.FINAL / "model.safetensors").read_bytes())
    return {"batches": batches.hexdigest(), "final weights": weights.hexdigest()}


def _optimizer_steps(checkpoint: Path) -> int:
    """Adam's own count, which shows a batch that was applied twice or never, whatever the ledger says."""
    counter = {"optimizer.lm_head.weight.step": torch.zeros(())}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(counter, checkpoint_id=checkpoint, no_dist=True)  # type: ignore[attr-defined]
    return int(counter.popitem()[1])
