"""Start a run in the ledger, or take up the one that is there."""

import json
import os
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tercet import run_folder
from tercet.config import Config, load_saved_config
from tercet.config.algorithm import PARTS
from tercet.errors import TercetError
from tercet.records import wire
from tercet.records.experience import TRAIN_TABLE
from tercet.weights import folders
from tercet_buffer.db import schema
from tercet_buffer.db.store import Store
from tercet_buffer.run import assignments, metrics, snapshots
from tercet_buffer.run.tasksets import TaskSets
from tercet_buffer.tables import holds, stored
from tercet_buffer.tables.admission import Admission

_IMPORT_GROUPS = 100
# What a ledger means by not having recorded a setting.
_UNRECORDED = {"model.quantize": None}
# Two entries of a run's meaning that are not settings. Each maps some of the settings to what it knows of them.
_FULL_PATHS, _CHECKSUMS = "full paths", "checksums"


def meaning(config: Config, tasks: TaskSets) -> dict[str, Any]:
    """The settings without which the steps so far and the steps to come would not be one run."""
    model = config.model.path
    settings = {
        "mode": config.mode,
        # Relative, so that a project can be moved or mounted elsewhere.
        "model.path": os.path.relpath(model, config.run_dir) if Path(model).is_absolute() else model,
        "model.lora": config.model.lora and config.model.lora.model_dump(),
        "model.quantize": config.model.quantize,
        "eval.path": tasks.held_out.checksum or None,
        **{f"eval.{key}": getattr(config.eval, key, None) for key in ("limit", "samples", "temperature")},
        # A part of the user's own counts by its name, wherever its file is.
        **{f"algorithm.{key}": Path(getattr(config.algorithm, key)).name for key in ("name", *PARTS)},
        "algorithm.teacher": config.algorithm.teacher and Path(config.algorithm.teacher).name,
    }
    if tasks.train:
        settings |= {"seed": config.seed, "rollout.samples": config.rollout.samples}
        settings["tasks.path"] = tasks.train.checksum
        settings["tasks.sets"] = [[each.weight, each.prompt, each.demonstrations] for each in config.tasks.sets]
        settings |= {f"tasks.{key}": getattr(config.tasks, key) for key in ("prompt", "chat", "per_step", "shuffle")}
    if config.mode == "train":
        settings["buffer.source"] = config.buffer.source and os.path.relpath(config.buffer.source, config.run_dir)
    if config.mode == "both":
        settings |= {f"sync.{key}": getattr(config.sync, key) for key in ("mode", "interval", "offset")}
    settings[_FULL_PATHS] = {"model.path": model, "buffer.source": str(config.buffer.source)}
    settings[_CHECKSUMS] = _checksums_of_frozen_models(config)
    return settings


def _checksums_of_frozen_models(config: Config) -> dict[str, str]:
    """Identify the models that every start loads again. Only a folder that Tercet wrote has a checksum."""
    paths = {}
    if config.model.lora or config.algorithm.needs_reference:
        paths["model.path"] = config.model.path
    if config.algorithm.teacher:
        paths["algorithm.teacher"] = config.algorithm.teacher
    checksums = {key: folders.checksum_of(Path(path)) for key, path in paths.items()}
    return {key: checksum for key, checksum in checksums.items() if checksum}


def check_resumable(db: sa.Connection, config: Config, tasks: TaskSets) -> bool:
    """Whether the ledger holds steps to go on from. Raises if it holds work that the config does not fit."""
    run = db.execute(schema.run.select()).first()
    if run is None or not run.scored:
        return False
    _check_unchanged(config, _UNRECORDED | run.meaning, meaning(config, tasks))
    if run.meaning["mode"] != config.mode:
        return False
    if (recorded := metrics.last_step(db, metrics.ROLLOUT) or 0) > tasks.steps:
        raise TercetError(f"`steps` is {tasks.steps}, but the run in {config.run_dir} has {recorded} already.")
    return True


def _check_unchanged(config: Config, before: dict[str, Any], now: dict[str, Any]) -> None:
    """Raise if a setting, or a frozen model, is not what the run had."""
    full_paths, checksums = now.pop(_FULL_PATHS), now.pop(_CHECKSUMS)
    for key, value in now.items():
        # Where only the run folder has moved, a relative path changes and the full one does not.
        is_same_place = key in full_paths and before.get(_FULL_PATHS, {}).get(key) == full_paths[key]
        if before.get(key, value) != value and not is_same_place and not _is_free(key, before["mode"], config.mode):
            raise TercetError(
                f"The run in {config.run_dir} cannot resume with another `{key}`: it was {json.dumps(before[key])} "
                f"and is now {json.dumps(value)}. Change it back, or choose a new `run_dir`."
            )
    for key, checksum in checksums.items():
        if before.get(_CHECKSUMS, {}).get(key, checksum) != checksum and not _is_free(key, before["mode"], config.mode):
            raise TercetError(
                f"The run in {config.run_dir} cannot resume: the weights at `{key}` have changed, as they do when "
                "the run that wrote them is trained further. Put the old folder back, or choose a new `run_dir`."
            )


def _is_free(key: str, mode_before: str, mode: str) -> bool:
    """What was only collected can be trained on in any way."""
    return (
        (mode_before, mode) == ("explore", "train") and key.startswith(("mode", "algorithm.")) and key != "model.path"
    )


def open_run(db: sa.Connection, config: Config, tasks: TaskSets) -> None:
    """Mark the run as running."""
    resumable = check_resumable(db, config, tasks)
    run = db.execute(schema.run.select()).first()
    settings = {"state": "running", "failure": None, "meaning": meaning(config, tasks), "steps": tasks.steps}
    if not run:
        db.execute(schema.run.insert(), {"id": 1, "trainer_epoch": 0, "scored": False, **settings})
    elif resumable or (run.state == "running" and _UNRECORDED | run.meaning == settings["meaning"]):
        db.execute(schema.run.update().values(settings))
        if config.mode != "train" and not config.is_async:
            # A run that was made shorter forgets the steps past its new end. None of them is in a batch.
            assignments.erase(
                db, schema.assignments.c.table_name == TRAIN_TABLE, schema.assignments.c.step > tasks.steps
            )
    else:
        _forget_training(db)
        if run.scored:
            _keep_what_was_collected(db, config)
        else:  # it has learned nothing, so a mended config starts it over
            assignments.erase(db)
            db.execute(schema.metrics.delete())
            db.execute(schema.outcomes.delete())
        db.execute(schema.run.update().values(trainer_epoch=run.trainer_epoch + 1, final_step=None, **settings))
    if not config.trains:
        holds.reopen(db, TRAIN_TABLE)
        snapshots.record_version(
            db, 0, run_folder.EVALUATED if (config.run_dir / run_folder.EVALUATED).is_dir() else ""
        )
        metrics.record(db, metrics.TRAINER, 0, {})


def import_source(store: Store, source: Path, config: Config, admission: Admission) -> None:
    """Copy another run's groups. Ids are kept, so doing it again after a crash adds only what is missing."""
    with store.reading() as db:
        if stored.last_batch(db, stored.TRAINER):
            return
    with closing(Store(load_saved_config(source))) as other, other.reading() as theirs:
        groups = schema.groups.c
        wanted = sa.select(groups.serial, groups.table_name, groups.id).where(
            groups.table_name.in_(config.buffer.tables)
        )
        rows = theirs.execute(wanted.order_by(groups.serial)).all()
        for start in range(0, len(rows), _IMPORT_GROUPS):
            with store.writing() as db:
                for serial, table, group_id in rows[start : start + _IMPORT_GROUPS]:
                    if stored.find_group(db, table, group_id):
                        continue
                    payload = stored.load_payload(theirs, serial)
                    try:
                        admission.add(db, [(admission.decode(payload), payload)])
                    except wire.MalformedError as error:
                        raise TercetError(
                            f"buffer.source: a group in {source} does not fit this model: {error}."
                        ) from None
    with store.writing() as db:
        for table in config.buffer.tables:
            holds.end(db, table)


def _forget_training(db: sa.Connection) -> None:
    db.execute(schema.snapshots.delete())
    db.execute(schema.readers.delete().filter_by(name=stored.TRAINER))
    for table in (schema.batch_groups, schema.batches):
        db.execute(table.delete().filter_by(reader=stored.TRAINER))


def _keep_what_was_collected(db: sa.Connection, config: Config) -> None:
    """From explore-only to train-only: steps count from 1 again, and the first evaluation still holds."""
    with suppress(FileNotFoundError):
        (config.run_dir / run_folder.METRICS).replace(config.run_dir / run_folder.EXPLORE_METRICS)
    db.execute(schema.metrics.delete().where(schema.metrics.c.source != metrics.EVAL))
    unfinished = [row for row in assignments.unbatched(db, TRAIN_TABLE) if row.state != "stored"]
    assignments.discard(db, unfinished, "surplus", "the collecting ended first")
    holds.end(db, TRAIN_TABLE)
