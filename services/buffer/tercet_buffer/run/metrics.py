"""Figures for each step. The ledger holds them; metrics.jsonl is a copy, rebuilt whenever the buffer starts."""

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
from tercet.records.experience import Group
from tercet_buffer.db.schema import metrics

ROLLOUT, TRAINER, EVAL = "rollout", "trainer", "eval"

# Built once, since they are on every step's path.
_of_source = metrics.c.source == sa.bindparam("source")
_LAST_STEP = sa.select(sa.func.max(metrics.c.step)).where(_of_source)
_RECORDED = sa.select(metrics.c.step).where(_of_source).filter_by(step=sa.bindparam("step"))


def summarize(
    prefix: str, assignments: Sequence[sa.Row[Any]], groups: Iterable[Group], other_drops: Iterable[str]
) -> dict[str, float]:
    """A mean over nothing is left out, not reported as zero."""
    means: defaultdict[str, list[float]] = defaultdict(list)
    counts = Counter(dict.fromkeys(("groups", "samples", "tokens", "unscored", "dropped"), 0))
    versions: set[int] = set()
    for group in groups:
        rewards = list(group.episode_rewards().values())
        episodes = len(set(group.episodes()))
        if any(each.role for each in group.experiences) and not rewards:
            counts.update(demonstrations=1)
            continue
        counts.update(groups=1, samples=episodes, unscored=episodes - len(rewards))
        if group.prefilled_tokens or group.cached_tokens:
            counts.update(prefilled_tokens=group.prefilled_tokens, cached_tokens=group.cached_tokens)
        means["reward"] += rewards
        means["no_signal"].append(len({*rewards, group.baseline} - {None}) < 2)
        if rewards:
            mean = fmean(rewards)
            means["reward_std"].append(math.sqrt(fmean([(reward - mean) ** 2 for reward in rewards])))
        for name, value in group.metrics.items():
            means[f"logged/{name}"].append(value)
        for experience in group.experiences:
            counts["tokens"] += (length := int(np.count_nonzero(experience.mask)))
            versions |= set() if experience.version is None else {experience.version}
            means["length"].append(length)
            means["truncated"].append(experience.finish_reason == "length")
            for name, reward in experience.rewards.items():
                means[f"reward/{name}"] += [] if reward is None else [reward]
    for reason in (*(row.reason for row in assignments if row.state == "dropped"), *other_drops):
        counts.update(("dropped", f"dropped/{reason}"))
    figures = {name: fmean(values) for name, values in means.items() if values} | counts
    if versions:
        figures["version"] = min(versions)
    figures = {f"{prefix}/{name}": value for name, value in figures.items()}
    if leased := [row for row in assignments if row.leased_at]:
        figures[f"time/{prefix}"] = max(row.settled_at for row in leased) - min(row.leased_at for row in leased)
    return figures


def record(db: sa.Connection, source: str, step: int, figures: Mapping[str, float]) -> None:
    """The first record stands, so that a replayed step does not appear twice."""
    if db.scalar(_RECORDED, {"source": source, "step": step}) is None:
        finite = {name: value for name, value in sorted(figures.items()) if math.isfinite(value)}
        db.execute(metrics.insert(), {"source": source, "step": step, "figures": finite})


def last_step(db: sa.Connection, source: str) -> int | None:
    return db.scalar(_LAST_STEP, {"source": source})


class MetricsFile:
    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / run_folder.METRICS
        self._next_step: int | None = None

    def write_through(self, db: sa.Connection, last: int) -> None:
        """Bring the file up to step `last`, with one line for each step that has figures."""
        if self._next_step is not None and last < self._next_step:
            return
        lines: defaultdict[int, dict[str, float]] = defaultdict(dict)
        wanted = metrics.c.source.in_((ROLLOUT, TRAINER, EVAL)) & metrics.c.step.between(self._next_step or 0, last)
        for row in db.execute(metrics.select().where(wanted).order_by(metrics.c.step, metrics.c.source)):
            lines[row.step] |= row.figures
        text = "".join(json.dumps({"step": step, **figures}) + "\n" for step, figures in lines.items() if figures)
        if self._next_step is None:
            run_folder.replace_text(self._path, text)
        else:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(text)
        self._next_step = last + 1
