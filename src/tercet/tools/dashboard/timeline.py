"""What each part of a run did and when, and how much each side waited."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tercet_buffer.reports import SamplingSpan

# What the trainer does in a step, from its end backwards.
_TRAINER_ACTIVITIES = {
    "time/sync": "publishing",
    "time/eval_loss": "evaluating",
    "time/train": "training",
    "time/wait": "waiting",
    "time/checkpoint": "checkpointing",
}
_TRAINER = "trainer"
_BUFFER = "buffer"  # in place of an explorer's address, for the rows of SFT and DPO


class Span(NamedTuple):
    """A bar of the timeline, in Unix seconds."""

    lane: str
    activity: str
    step: float
    start: float
    end: float


def describe(lines: Sequence[Mapping[str, float]], sampling: Sequence[SamplingSpan]) -> dict[str, Any]:
    """The bars for some lines of metrics, and the share of the time that each side waited, if the run has that side.

    Shares are of the trainer's steps. So the evaluations before the first and after the last count for neither
    side, and nor does the time for which a run was stopped.
    """
    of_sampling = sorted(_sampling_span(span) for span in sampling)
    of_training = [span for line in lines for span in _trainer_spans(line)]
    explorers = [span for span in of_sampling if span.lane != _BUFFER]
    trainer = [span for span in of_training if span.lane == _TRAINER]
    weight_sync = [span for span in of_training if span.lane != _TRAINER]

    trainer_waits = explorers_wait = None
    if steps_s := _covered_s(trainer):
        trainer_waits = _covered_s(span for span in trainer if span.activity == "waiting") / steps_s
        if any(span.activity == "sampling" for span in explorers):
            without_explorers_s = _covered_s(trainer + explorers) - _covered_s(explorers)
            explorers_wait = without_explorers_s / steps_s
    return {
        "spans": [span._asdict() for span in of_sampling + trainer + weight_sync],
        "trainer_waits": trainer_waits,
        "explorers_wait": explorers_wait,
    }


def _sampling_span(span: SamplingSpan) -> Span:
    if span.explorer == _BUFFER:
        return Span(_BUFFER, "tokenizing", span.step, span.start, span.end)
    activity = "evaluating" if span.is_held_out else "sampling"
    return Span(f"explorer {span.explorer}", activity, span.step, span.start, span.end)


def _trainer_spans(line: Mapping[str, float]) -> Iterator[Span]:
    end = line.get("time/end")
    if not end:
        return
    if "time/publish" in line:
        yield Span("weight sync", "publishing", line["step"], end, end + line["time/publish"])
    for key, activity in _TRAINER_ACTIVITIES.items():
        if seconds := line.get(key):
            # A checkpoint is of the step before the one that waits for it.
            step = line["step"] - 1 if activity == "checkpointing" else line["step"]
            yield Span(_TRAINER, activity, step, end - seconds, end)
            end -= seconds


def _covered_s(spans: Iterable[Span]) -> float:
    """The seconds in which any of the spans goes on."""
    total, reached = 0.0, -math.inf
    for span in sorted(spans, key=lambda span: span.start):
        total += max(0, span.end - max(span.start, reached))
        reached = max(reached, span.end)
    return total
