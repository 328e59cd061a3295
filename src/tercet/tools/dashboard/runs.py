"""What the dashboard knows about one run, live or finished. It only reads."""

import statistics
import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tercet.cli.export import run_config
from tercet.cli.status import report_on
from tercet.records.experience import EVAL_TABLE
from tercet.records.metrics_file import read_lines
from tercet.tools.dashboard.rollouts import ExperienceIndex
from tercet.tools.diagnosis import WINDOW, diagnose
from tercet_buffer.db import schema
from tercet_buffer.db.store import Store

MAX_POINTS = 1000
TIMELINE_STEPS = 12
_LISTED = 50


class Run:
    def __init__(self, run_dir: Path, name: str) -> None:
        self.name, self._config = name, run_config(run_dir)
        self._store = Store(self._config)
        self.rollouts = ExperienceIndex(self._config, self._store)
        self._lines: list[dict[str, float]] = []
        self._offset, self._lock = 0, threading.Lock()

    def summary(self) -> dict[str, Any]:
        lines, dropped, letters = self._read(), schema.assignments.c, schema.dead_letters.c
        drops = sa.select(dropped.step, dropped.reason, dropped.detail).filter_by(state="dropped")
        dead = sa.select(letters.id, letters.reason).order_by(letters.received_at.desc())
        with self._store.reading() as db:
            latest = {
                "latest_drops": [list(row) for row in db.execute(drops.order_by(dropped.step.desc()).limit(_LISTED))],
                "latest_dead_letters": [list(row) for row in db.execute(dead.limit(_LISTED))],
            }
        warnings = diagnose(self._config, [*lines[: WINDOW + 1], *lines[WINDOW + 1 :][-WINDOW:]])
        return report_on(self._config, self._store) | latest | {"warnings": list(warnings.values())}

    def curves(self) -> dict[str, list[list[float]]]:
        """Steps and values for each key. A long run's are averaged in equal spans."""
        points: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
        for line in self._read():
            for key in line.keys() - {"step", "time/end"}:
                points[key].append((line["step"], line[key]))
        curves = {}
        for key, pairs in points.items():
            size = -(-len(pairs) // MAX_POINTS)
            spans = [pairs[start : start + size] for start in range(0, len(pairs), size)]
            curves[key] = [[span[-1][0] for span in spans], [statistics.fmean(v for _, v in span) for span in spans]]
        return curves

    def timeline(self, last: int | None) -> list[dict[str, Any]]:
        """Spans of time, each in a lane, for the steps up to `last`."""
        lines = [line for line in self._read() if last is None or line["step"] <= last][-TIMELINE_STEPS:]
        first, last = (int(lines[0]["step"]), int(lines[-1]["step"])) if lines else (0, 0)
        work = schema.assignments.c
        times = sa.select(
            work.explorer, work.table_name, work.batch, sa.func.min(work.leased_at), sa.func.max(work.settled_at)
        )
        times = times.filter_by(state="stored").where(
            work.table_name.in_(("train", "eval")), work.batch.between(first, last)
        )
        with self._store.reading() as db:
            spans = [
                (f"explorer {address or ''}", "evaluating" if table == EVAL_TABLE else "sampling", *rest)
                for address, table, *rest in db.execute(times.group_by(work.explorer, work.table_name, work.batch))
            ]
        spans = sorted(span for span in spans if None not in span) + [
            span for line in lines for span in _trainer_spans(line)
        ]
        return [dict(zip(("lane", "activity", "step", "start", "end"), span, strict=True)) for span in spans]

    def _read(self) -> list[dict[str, float]]:
        with self._lock:
            try:
                new, self._offset = read_lines(self._config.run_dir, self._offset)
                self._lines = self._lines + new
            except ValueError:  # the run was started over
                self._lines, self._offset = read_lines(self._config.run_dir)
            return self._lines


def _trainer_spans(line: dict[str, float]) -> Iterator[tuple[Any, ...]]:
    if not (end := line.get("time/end")):
        return
    if "time/publish" in line:
        yield "weight sync", "publishing", line["step"], end, end + line["time/publish"]
    for key, activity in (
        ("sync", "publishing"),
        ("train", "training"),
        ("wait", "waiting"),
        ("checkpoint", "checkpointing"),
    ):
        if seconds := line.get(f"time/{key}"):
            step = line["step"] - (key == "checkpoint")  # which is written after the step before
            yield "trainer", activity, step, end - seconds, end
            end -= seconds
