"""Plan steps and evaluations as their versions appear, and close them once they are settled."""

from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from tercet import wire
from tercet.config import Config
from tercet.experience import EVAL_TABLE, TRAIN_TABLE
from tercet_buffer import assignments, metrics, snapshots, tables
from tercet_buffer.tasksets import TaskSets, assignment_id


def plan(db: sa.Connection, tasks: TaskSets) -> None:
    schedule = tasks.schedule
    if (newest := snapshots.newest_version(db)) is None:
        return
    if schedule.evaluates(newest) and assignments.last_planned(db, EVAL_TABLE) != newest:
        assignments.plan(db, EVAL_TABLE, newest, newest, tasks.eval_indices())
    for step in range(_next_unplanned(db), schedule.steps + 1):
        if schedule.version_for(step) > newest:
            break
        assignments.plan(db, TRAIN_TABLE, step, schedule.version_for(step), tasks.train_indices(step))


def close_evaluations(db: sa.Connection) -> None:
    for step, settled in assignments.unclosed_steps(db, EVAL_TABLE).items():
        if settled:
            _account(db, metrics.EVAL, step, assignments.close_step(db, EVAL_TABLE, step))


def close_batches(db: sa.Connection, config: Config) -> Iterator[dict[str, float]]:
    """Record each batch that is ready, in order, and yield its figures."""
    for step, settled in assignments.unclosed_steps(db, TRAIN_TABLE).items():
        if not settled:
            return
        serials, figures = _account(db, metrics.ROLLOUT, step, assignments.close_step(db, TRAIN_TABLE, step))
        tables.record_batch(db, tables.TRAINER, step, serials, hyperparameters(config))
        yield figures


def oldest_needed_version(db: sa.Connection, tasks: TaskSets) -> int:
    """Counts the step after the last one too, so that a finished run can be made longer."""
    in_use = assignments.oldest_version(db, "pending", "leased")
    needed = (in_use, tasks.schedule.version_for(_next_unplanned(db)), snapshots.newest_version(db))
    return min(version for version in needed if version is not None)


def hyperparameters(config: Config) -> dict[str, float]:
    optimizer = config.optimizer
    return {
        "lr": optimizer.lr,
        "beta1": optimizer.betas[0],
        "beta2": optimizer.betas[1],
        "weight_decay": optimizer.weight_decay,
        "max_grad_norm": optimizer.max_grad_norm,
        "importance_cap": config.algorithm.importance_cap,
    }


def _next_unplanned(db: sa.Connection) -> int:
    return (assignments.last_planned(db, TRAIN_TABLE) or 0) + 1


def _account(
    db: sa.Connection, source: str, step: int, rows: Sequence[assignments.Row]
) -> tuple[list[int], dict[str, float]]:
    """Record the figures of settled assignments. Returns their groups' serials too."""
    stored = [row for row in rows if row.state == "stored"]
    found = (tables.find_group(db, row.table_name, assignment_id(row.step, row.slot)) for row in stored)
    serials = [serial for serial in found if serial is not None]
    figures = metrics.summarize(source, rows, (wire.decode_group(tables.load_payload(db, each)) for each in serials))
    metrics.record(db, source, step, figures)
    return serials, figures
