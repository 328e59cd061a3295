"""Held-out tasks: when they are sampled, and their metrics."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

import sqlalchemy as sa

from tercet.config import Config
from tercet.records.experience import EVAL_TABLE, Group
from tercet.schedule import Schedule
from tercet_buffer.run import assignments, difficulty, metrics
from tercet_buffer.run.assignments import TaskSlot
from tercet_buffer.run.metrics import Metrics
from tercet_buffer.run.tasksets import TaskSets
from tercet_buffer.tables import stored


def advance(db: sa.Connection, schedule: Schedule, tasks: TaskSets, newest: int) -> None:
    """Plan the `newest` version's evaluation if it is due, and record each evaluation that is settled."""
    last_planned = assignments.last_planned_step(db, EVAL_TABLE)
    if schedule.evaluates(newest) and newest not in (last_planned, metrics.last_step(db, metrics.EVAL)):
        assignments.plan(db, EVAL_TABLE, newest, [TaskSlot(newest, task, task) for task in range(len(tasks.held_out))])
    for step, is_settled in assignments.unclosed_steps(db, EVAL_TABLE).items():
        if is_settled:
            rows = assignments.close_step(db, EVAL_TABLE, step)
            metrics.record(db, metrics.EVAL, step, _summarize(db, schedule.config, tasks, rows))
            stored.count_use(db, assignments.serials(db, rows))


def _summarize(db: sa.Connection, config: Config, tasks: TaskSets, rows: Sequence[assignments.Row]) -> Metrics:
    """An evaluation's metrics over all its tasks and, if the config has `sets`, for each set."""
    assert config.eval
    by_prefix = {metrics.EVAL: list(rows)}
    if config.eval.sets:
        for row in rows:
            label = tasks.held_out.source_of(row.task_index).label
            by_prefix.setdefault(f"{metrics.EVAL}/{label}", []).append(row)
    summary: Metrics = {}
    for prefix, its_rows in by_prefix.items():
        groups = [stored.load_group(db, serial) for serial in assignments.serials(db, its_rows)]
        part = metrics.summarize(prefix, its_rows, groups, ())
        for name, value in at_k(groups, config.eval.samples, config.tasks.pass_reward).items():
            part[f"{prefix}/{name}"] = value
        summary = part | summary  # a set that is named like a metric does not replace it
    # The sets are sampled together, so only the whole has a time.
    return {name: value for name, value in summary.items() if not name.startswith(f"time/{metrics.EVAL}/")}


def at_k(groups: Sequence[Group], samples: int, pass_reward: float) -> Metrics:
    """mean@k and pass@k over tasks, each with its standard error.

    pass@k is given for `samples` and each power of two below it. A task with fewer than k scored replies has none.
    """
    powers_of_two = {2**power for power in range(samples.bit_length())}
    by_task: defaultdict[str, list[float]] = defaultdict(list)
    for group in groups:
        if rewards := group.episode_rewards():
            by_task[f"mean@{samples}"].append(statistics.fmean(rewards.values()))
        passed = difficulty.passes(group, pass_reward)
        for k in sorted({samples, *powers_of_two}):
            if k <= len(passed):
                # The chance that k of the replies, drawn without replacement, hold one that passes.
                by_task[f"pass@{k}"].append(1 - math.comb(passed.count(False), k) / math.comb(len(passed), k))
    summary = {}
    for name, values in by_task.items():
        summary[name] = statistics.fmean(values)
        if len(values) > 1:
            summary[f"{name}_se"] = statistics.stdev(values) / math.sqrt(len(values))
    return summary
