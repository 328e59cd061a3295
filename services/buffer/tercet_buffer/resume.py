"""Start a run in the ledger, or take up the one that is there."""

import json
import os
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tercet.config import Config
from tercet.errors import TercetError
from tercet.experience import TRAIN_TABLE
from tercet_buffer import schema, tables
from tercet_buffer.tasksets import TaskSets, assignment_id


def meaning(config: Config, tasks: TaskSets) -> dict[str, Any]:
    """The settings without which the steps so far and the steps to come would not be one run."""
    model, held_out = config.model.path, config.eval
    return {
        "seed": config.seed,
        # Relative, so that a project can be moved or mounted elsewhere.
        "model.path": os.path.relpath(model, config.run_dir) if Path(model).is_absolute() else model,
        "tasks.path": f"a file with the checksum {tasks.train.fingerprint[:12]}",
        **{f"tasks.{key}": getattr(config.tasks, key) for key in ("prompt", "chat", "per_step", "shuffle")},
        "eval.path": tasks.held_out and f"a file with the checksum {tasks.held_out.fingerprint[:12]}",
        **{f"eval.{key}": getattr(held_out, key, None) for key in ("limit", "samples", "temperature")},
        "rollout.samples": config.rollout.samples,
        "algorithm.name": config.algorithm.name,
        "sync.interval": config.sync.interval,
        "sync.offset": config.sync.offset,
    }


def check_resumable(db: sa.Connection, config: Config, tasks: TaskSets) -> bool:
    """Whether the ledger holds work worth keeping. Raises if it does and the config does not fit it."""
    run = db.execute(schema.run.select()).first()
    if run is None or not run.scored:
        return False
    for key, now in meaning(config, tasks).items():
        if (before := run.meaning.get(key, now)) != now:
            raise TercetError(
                f"The run in {config.run_dir} cannot resume with another `{key}`: it was {json.dumps(before)} "
                f"and is now {json.dumps(now)}. Change it back, or choose a new `run_dir`."
            )
    if (recorded := tables.last_batch(db, tables.TRAINER)) > tasks.schedule.steps:
        raise TercetError(f"`steps` is {tasks.schedule.steps}, but the run in {config.run_dir} has {recorded} already.")
    return True


def open_run(db: sa.Connection, config: Config, tasks: TaskSets) -> int:
    """Mark the run as running under a new buffer epoch, and return that."""
    check_resumable(db, config, tasks)
    run = db.execute(schema.run.select().with_for_update()).first()
    settings = {"state": "running", "failure": None, "meaning": meaning(config, tasks), "steps": tasks.schedule.steps}
    if run and (run.scored or (run.state == "running" and run.meaning == settings["meaning"])):
        db.execute(schema.run.update().values(buffer_epoch=run.buffer_epoch + 1, **settings))
        _unplan_after(db, tasks.schedule.steps)
        return int(run.buffer_epoch + 1)
    # A run that never scored a sample has learned nothing, so a mended config starts it over.
    for table in reversed(schema.metadata.sorted_tables):
        db.execute(table.delete())
    epochs = {"buffer_epoch": run.buffer_epoch + 1 if run else 1, "trainer_epoch": run.trainer_epoch + 1 if run else 0}
    db.execute(schema.run.insert(), {"id": 1, "scored": False, **epochs, **settings})
    return epochs["buffer_epoch"]


def _unplan_after(db: sa.Connection, last_step: int) -> None:
    """A run that was made shorter forgets the steps past its new end. None of them is in a batch."""
    beyond = (schema.assignments.c.table_name == TRAIN_TABLE) & (schema.assignments.c.step > last_step)
    for row in db.execute(schema.assignments.select().where(beyond)).all():
        if serial := tables.find_group(db, TRAIN_TABLE, assignment_id(row.step, row.slot)):
            tables.delete_groups(db, [serial])
    db.execute(schema.assignments.delete().where(beyond))
