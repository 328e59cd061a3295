"""Held-out tasks: when they are sampled, and their figures."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

import sqlalchemy as sa

from tercet.records.experience import EVAL_TABLE, Group
from tercet.schedule import Schedule
from tercet_buffer.run import assignments, difficulty, metrics
from tercet_buffer.run.tasksets import TaskSets
from tercet_buffer.tables import stored


def advance(db: sa.Connection, schedule: Schedule, tasks: TaskSets, newest: int) -> None:
    begun = (assignments.last_planned(db, EVAL_TABLE) or (None,))[0]
    if schedule.evaluates(newest) and newest not in (begun, metrics.last_step(db, metrics.EVAL)):
        assignments.plan(db, EVAL_TABLE, newest, [(newest, task, task) for task in range(len(tasks.held_out))])
    for step, settled in assignments.unclosed_steps(db, EVAL_TABLE).items():
        if settled:
            rows = assignments.close_step(db, EVAL_TABLE, step)
            metrics.record(db, metrics.EVAL, step, _figures(db, schedule, tasks, rows))
            stored.count_use(db, assignments.serials(db, rows))


def _figures(
    db: sa.Connection, schedule: Schedule, tasks: TaskSets, rows: Sequence[assignments.Row]
) -> dict[str, float]:
    """Over all the tasks and, if the config has `sets`, for each."""
    settings, parts = schedule.config.eval, defaultdict(list, {metrics.EVAL: list(rows)})
    assert settings
    for row in rows if settings.sets else ():
        parts[f"{metrics.EVAL}/{tasks.held_out.source_of(row.task_index).label}"].append(row)
    figures: dict[str, float] = {}
    for prefix, part in parts.items():
        groups = [stored.load_group(db, serial) for serial in assignments.serials(db, part)]
        scores = at_k(groups, settings.samples, schedule.config.tasks.pass_reward)
        figures = (
            metrics.summarize(prefix, part, groups, ())
            | {f"{prefix}/{name}": value for name, value in scores.items()}
            | figures
        )
    return {name: value for name, value in figures.items() if not name.startswith(f"time/{metrics.EVAL}/")}


def at_k(groups: Sequence[Group], samples: int, pass_reward: float) -> dict[str, float]:
    """Means over tasks, each with its standard error. A task with fewer than k scored samples has no pass@k."""
    by_task: defaultdict[str, list[float]] = defaultdict(list)
    for group in groups:
        if rewards := group.episode_rewards():
            by_task[f"mean@{samples}"].append(statistics.fmean(rewards.values()))
        passed = difficulty.passes(group, pass_reward)
        for k in sorted({samples, *(1 << power for power in range(samples.bit_length()))}):
            if k <= len(passed):
                # The chance that k of the samples, drawn without replacement, hold one that passes.
                by_task[f"pass@{k}"].append(1 - math.comb(passed.count(False), k) / math.comb(len(passed), k))
    figures = {name: statistics.fmean(values) for name, values in by_task.items()}
    errors = {name: statistics.stdev(each) / math.sqrt(len(each)) for name, each in by_task.items() if len(each) > 1}
    return figures | {f"{name}_se": error for name, error in errors.items()}
