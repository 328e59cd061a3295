"""The metrics of each step. The ledger holds them; metrics.jsonl is a copy, rebuilt whenever the buffer starts."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import sqlalchemy as sa

from tercet import run_folder
from tercet.records.experience import Experience, Group
from tercet_buffer.db.schema import metrics

# The sources of metrics. An evaluation has up to two: `EVAL` for its sampled replies, and `LOSS` for its given ones.
ROLLOUT, TRAINER, EVAL, LOSS = "rollout", "trainer", "eval", "loss"

Metrics = dict[str, float]

# Built once, since they are on every step's path.
_of_source = metrics.c.source == sa.bindparam("source")
_LAST_STEP = sa.select(sa.func.max(metrics.c.step)).where(_of_source)
_RECORDED = sa.select(metrics.c.step).where(_of_source).filter_by(step=sa.bindparam("step"))


class _Tally:
    """What a step's groups add up to."""

    def __init__(self) -> None:
        self.averaged: defaultdict[str, list[float]] = defaultdict(list)
        self.counts = Counter(groups=0, samples=0, tokens=0, unscored=0, dropped=0)
        self.versions: set[int] = set()

    def add_group(self, group: Group) -> None:
        rewards = list(group.episode_rewards().values())
        is_demonstration = not rewards and any(experience.role for experience in group.experiences)
        if is_demonstration:
            self.counts["demonstrations"] += 1
            return
        episodes = len(set(group.episodes()))
        self.counts.update(groups=1, samples=episodes, unscored=episodes - len(rewards))
        if group.prefilled_tokens or group.cached_tokens:
            self.counts.update(prefilled_tokens=group.prefilled_tokens, cached_tokens=group.cached_tokens)
        self.averaged["reward"] += rewards
        compared = {*rewards, group.baseline} - {None}
        self.averaged["no_signal"].append(len(compared) < 2)
        if rewards:
            mean = fmean(rewards)
            self.averaged["reward_std"].append(math.sqrt(fmean([(reward - mean) ** 2 for reward in rewards])))
        for name, value in group.metrics.items():
            self.averaged[f"logged/{name}"].append(value)
        for experience in group.experiences:
            self._add_experience(experience)

    def add_drop(self, reason: str) -> None:
        self.counts["dropped"] += 1
        self.counts[f"dropped/{reason}"] += 1

    def totals(self) -> Metrics:
        totals = {name: fmean(values) for name, values in self.averaged.items() if values} | self.counts
        if self.versions:
            totals["version"] = min(self.versions)
        return totals

    def _add_experience(self, experience: Experience) -> None:
        length = int(np.count_nonzero(experience.mask))
        self.counts["tokens"] += length
        self.averaged["length"].append(length)
        self.averaged["truncated"].append(experience.finish_reason == "length")
        if experience.version is not None:
            self.versions.add(experience.version)
        for name, reward in experience.rewards.items():
            if reward is not None:
                self.averaged[f"reward/{name}"].append(reward)


def summarize(
    prefix: str, assignments: Sequence[sa.Row[Any]], groups: Iterable[Group], other_drops: Iterable[str]
) -> Metrics:
    """The metrics of some groups and their assignments, under a prefix. A mean over nothing is left out, not zero.

    `other_drops` has a reason for each drop that had no assignment.
    """
    tally = _Tally()
    for group in groups:
        tally.add_group(group)
    for row in assignments:
        if row.state == "dropped":
            tally.add_drop(row.reason)
    for reason in other_drops:
        tally.add_drop(reason)
    summary = {f"{prefix}/{name}": value for name, value in tally.totals().items()}
    if leased := [row for row in assignments if row.leased_at]:
        summary[f"time/{prefix}"] = max(row.settled_at for row in leased) - min(row.leased_at for row in leased)
    return summary


def record(db: sa.Connection, source: str, step: int, values: Mapping[str, float]) -> None:
    """Record a step's finite metrics. The first record stands, so that a replayed step does not appear twice."""
    if db.scalar(_RECORDED, {"source": source, "step": step}) is None:
        finite = {name: value for name, value in sorted(values.items()) if math.isfinite(value)}
        db.execute(metrics.insert(), {"source": source, "step": step, "figures": finite})


def last_step(db: sa.Connection, source: str) -> int | None:
    """The last step that has metrics from this source, if any has."""
    return db.scalar(_LAST_STEP, {"source": source})


def trained_steps(db: sa.Connection) -> int:
    return last_step(db, TRAINER) or 0


def latest_evaluation(db: sa.Connection) -> Metrics:
    """The `step` and the metrics that the newest evaluation has so far. Empty before the first."""
    is_evaluation = metrics.c.source.in_((EVAL, LOSS))
    step = db.scalar(sa.select(sa.func.max(metrics.c.step)).where(is_evaluation))
    if step is None:
        return {}
    latest: Metrics = {"step": step}
    for row in db.execute(metrics.select().where(is_evaluation).filter_by(step=step)):
        latest |= row.figures
    return latest


class MetricsFile:
    """Writes metrics.jsonl: whole the first time, and then by adding lines."""

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / run_folder.METRICS
        self._next_step: int | None = None

    def write_through(self, db: sa.Connection, last: int) -> None:
        """Bring the file up to step `last`, with one line for each step that has metrics."""
        if self._next_step is not None and last < self._next_step:
            return
        lines: defaultdict[int, Metrics] = defaultdict(dict)
        is_known = metrics.c.source.in_((ROLLOUT, TRAINER, EVAL, LOSS))
        wanted = is_known & metrics.c.step.between(self._next_step or 0, last)
        for row in db.execute(metrics.select().where(wanted).order_by(metrics.c.step, metrics.c.source)):
            lines[row.step] |= row.figures
        text = "".join(json.dumps({"step": step, **values}) + "\n" for step, values in lines.items() if values)
        if self._next_step is None:
            run_folder.replace_text(self._path, text)
        else:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(text)
        self._next_step = last + 1
