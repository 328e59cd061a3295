"""What the dashboard knows about one run, live or finished. It only reads."""

import math
import statistics
import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tercet.records.metrics_file import read_lines
from tercet.tools.dashboard.index import ExperienceIndex
from tercet.tools.diagnosis import diagnose, first_and_latest
from tercet.tools.saved_runs import run_config
from tercet.tools.status import report_on
from tercet_buffer.reports import LedgerReader

MAX_POINTS = 1000
TIMELINE_STEPS = 12
_LISTED = 50
# What the trainer does in a step, from its end backwards.
_TRAINER_ACTIVITIES = {
    "time/sync": "publishing",
    "time/train": "training",
    "time/wait": "waiting",
    "time/checkpoint": "checkpointing",
}


class Span(NamedTuple):
    """A bar of the timeline, in Unix seconds."""

    lane: str
    activity: str
    step: float
    start: float
    end: float


class Run:
    def __init__(self, run_dir: Path, name: str) -> None:
        self.name = name
        self._config = run_config(run_dir)
        self._ledger = LedgerReader(self._config)
        self.rollouts = ExperienceIndex(self._config, self._ledger)
        self._lines: list[dict[str, float]] = []
        self._offset = 0
        self._lock = threading.Lock()

    def summary(self) -> dict[str, Any]:
        warnings = diagnose(self._config, first_and_latest(self._metrics_lines()))
        return report_on(self._config, self._ledger) | {
            "latest_drops": self._ledger.latest_drops(_LISTED),
            "latest_dead_letters": self._ledger.latest_dead_letters(_LISTED),
            "warnings": list(warnings.values()),
        }

    def curves(self) -> dict[str, list[list[float]]]:
        """The steps and the values of each metric."""
        points: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
        for line in self._metrics_lines():
            for key in line.keys() - {"step", "time/end"}:
                points[key].append((line["step"], line[key]))
        return {key: _curve(points[key]) for key in points}

    def timeline(self, last_step: int | None) -> list[dict[str, Any]]:
        """Who did what and when, in the steps that end with `last_step` or with the newest."""
        lines = [line for line in self._metrics_lines() if last_step is None or line["step"] <= last_step]
        lines = lines[-TIMELINE_STEPS:]
        steps = [int(line["step"]) for line in lines] or [0]
        spans = []
        for sampling in self._ledger.sampling_spans(steps[0], steps[-1]):
            activity = "evaluating" if sampling.is_held_out else "sampling"
            spans.append(Span(f"explorer {sampling.explorer}", activity, sampling.step, sampling.start, sampling.end))
        spans.sort()
        for line in lines:
            spans += _trainer_spans(line)
        return [span._asdict() for span in spans]

    def _metrics_lines(self) -> list[dict[str, float]]:
        with self._lock:
            try:
                new_lines, self._offset = read_lines(self._config.run_dir, self._offset)
                self._lines = self._lines + new_lines
            except ValueError:  # the run was started over
                self._lines, self._offset = read_lines(self._config.run_dir)
            return self._lines


def _curve(points: list[tuple[float, float]]) -> list[list[float]]:
    """Steps and values. In a long run, each is the mean over a stretch of steps."""
    stretch = math.ceil(len(points) / MAX_POINTS)
    steps, values = [], []
    for start in range(0, len(points), stretch):
        own_steps, own_values = zip(*points[start : start + stretch], strict=True)
        steps.append(own_steps[-1])
        values.append(statistics.fmean(own_values))
    return [steps, values]


def _trainer_spans(line: dict[str, float]) -> Iterator[Span]:
    end = line.get("time/end")
    if not end:
        return
    if "time/publish" in line:
        yield Span("weight sync", "publishing", line["step"], end, end + line["time/publish"])
    for key, activity in _TRAINER_ACTIVITIES.items():
        if seconds := line.get(key):
            # A checkpoint is of the step before the one that waits for it.
            step = line["step"] - 1 if activity == "checkpointing" else line["step"]
            yield Span("trainer", activity, step, end - seconds, end)
            end -= seconds
