"""Record a step's batch for the trainer, with its settings and its metrics."""

from collections.abc import Sequence

import sqlalchemy as sa

from tercet.config import Config
from tercet.schedule import learning_rate
from tercet_buffer.run import assignments, metrics
from tercet_buffer.run.metrics import Metrics
from tercet_buffer.tables import stored


def record(
    db: sa.Connection,
    config: Config,
    step: int,
    steps: int,
    serials: Sequence[int],
    rows: Sequence[assignments.Row] = (),
    other_drops: Sequence[str] = (),
) -> Metrics:
    """Record the groups `serials` as the batch of `step`, in a run of `steps`. Returns the batch's metrics."""
    stored.record_batch(db, stored.TRAINER, step, serials, hyperparameters(config, step, steps))
    return record_metrics(db, step, serials, rows, other_drops)


def record_metrics(
    db: sa.Connection,
    step: int,
    serials: Sequence[int],
    rows: Sequence[assignments.Row],
    other_drops: Sequence[str] = (),
) -> Metrics:
    """Record and return a step's `rollout/` metrics.

    `rows` are the assignments that it accounts for, and `other_drops` has a reason for each drop that had none.
    """
    groups = (stored.load_group(db, serial) for serial in serials)
    summary = metrics.summarize(metrics.ROLLOUT, rows, groups, other_drops)
    if "rollout/version" in summary:
        summary["rollout/staleness"] = max(0, step - 1 - summary["rollout/version"])
    metrics.record(db, metrics.ROLLOUT, step, summary)
    return summary


def hyperparameters(config: Config, step: int = 1, steps: int = 1) -> dict[str, float]:
    """Every number that a step's update depends on."""
    optimizer = config.optimizer
    of_algorithm = {key: float(value) for key, value in config.algorithm if isinstance(value, int | float)}
    return of_algorithm | {
        "lr": learning_rate(optimizer, step, steps),
        "beta1": optimizer.betas[0],
        "beta2": optimizer.betas[1],
        "weight_decay": optimizer.weight_decay,
        "max_grad_norm": optimizer.max_grad_norm,
        "max_new_tokens": config.rollout.max_new_tokens,
    }
