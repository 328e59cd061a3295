"""Signs in a run's metrics that it is going wrong, each with its likely cause and the setting to try."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from tercet.config import Config

WINDOW = 5  # steps

Means = Mapping[str, float]
Line = TypeVar("Line")

_MOST_GROUPS = _MOST_OF_A_STEP = 0.7
_MOST_REPLIES = 0.5
_CLEAR_FALL = 0.1  # in the share of replies that are cut short, from a run's first two steps to its latest two
_COLLAPSED_ENTROPY, _COLLAPSED_SHARE = 0.1, 0.2  # in nats; and of the entropy at first
_ROUNDING_GAP, _GAP_GROWTH, _LARGE_GAP = 0.06, 3, 0.3
# The metrics that the checks read. A long run has a diagnosis for every step, so no others are averaged.
_WATCHED = (
    "rollout/no_signal",
    "rollout/truncated",
    "rollout/staleness",
    "actor/entropy",
    "actor/logprob_gap",
    "time/step",
    "time/wait",
    "time/rollout",
)


@dataclass
class Trouble:
    """One kind of warning, over a whole run."""

    message: str  # as it was at the last step at which it held
    stretches: list[tuple[int, int]] = field(default_factory=list)  # the first and last step of each
    holds: bool = False  # at the newest step


class History:
    """Every warning that has held in a run. Give it the run's lines of metrics in order."""

    def __init__(self, config: Config) -> None:
        self.troubles: dict[str, Trouble] = {}  # by kind, in the order in which they began
        self._config = config
        self._lines: list[Means] = []

    def add(self, line: Means) -> None:
        self._lines = first_and_latest([*self._lines, line])
        messages = diagnose(self._config, self._lines)
        step = int(line["step"])
        for kind, message in messages.items():
            trouble = self.troubles.setdefault(kind, Trouble(message))
            trouble.message = message
            if trouble.holds:
                first_step, _ = trouble.stretches[-1]
                trouble.stretches[-1] = (first_step, step)
            else:
                trouble.stretches.append((step, step))
        for kind, trouble in self.troubles.items():
            trouble.holds = kind in messages


def diagnose(config: Config, lines: Sequence[Means]) -> dict[str, str]:
    """A message for each kind of trouble that the metrics show. The last steps are compared with the first."""
    trained = [line for line in lines if "time/step" in line]
    if len(trained) < WINDOW:
        return {}
    first, last = _means(trained[:WINDOW]), _means(trained[-WINDOW:])
    trainer_idle = _trainer_idle(config, last)
    messages = {
        "no_signal": _no_signal(config, last),
        "truncated": None if _is_learning_to_stop(trained) else _truncated(config, last),
        "entropy": _collapsed_entropy(config, first, last),
        "gap": _growing_gap(config, first, last),
        "trainer_idle": trainer_idle,
        "explorer_idle": None if trainer_idle else _explorer_idle(config, last),
    }
    return {kind: message for kind, message in messages.items() if message and kind not in config.monitor.mute}


def first_and_latest(lines: list[Line]) -> list[Line]:
    """Those of a run's lines that `diagnose` looks at."""
    first_count = WINDOW + 1  # step 0 may have a line of its own
    return lines[:first_count] + lines[first_count:][-WINDOW:]


def _means(lines: Sequence[Means]) -> Means:
    values = {key: [line[key] for line in lines if key in line] for key in _WATCHED}
    return {key: statistics.fmean(found) for key, found in values.items() if found}


def _no_signal(config: Config, last: Means) -> str | None:
    share = last.get("rollout/no_signal", 0)
    if not config.algorithm.compares or share <= _MOST_GROUPS:
        return None
    return (
        f"{share:.0%} of groups have no signal: their replies all get one reward. The tasks are probably too "
        "hard or too easy. Try more `rollout.samples`, `tasks.target_pass_rate: 0.5`, or partial credit."
    )


def _is_learning_to_stop(trained: Sequence[Means]) -> bool:
    """Whether a young run already has clearly fewer replies cut short than it began with. It may need no change."""
    at_first, now = (_means(lines).get("rollout/truncated", 0) for lines in (trained[:2], trained[-2:]))
    return len(trained) < 2 * WINDOW and now < at_first - _CLEAR_FALL


def _truncated(config: Config, last: Means) -> str | None:
    share = last.get("rollout/truncated", 0)
    if share <= _MOST_REPLIES:
        return None
    limit = f"`rollout.max_new_tokens` from {config.rollout.max_new_tokens}"
    if config.mode == "serve":
        limit = f"your agent's `max_tokens` or {limit}"
    return (
        f"{share:.0%} of replies are cut short, so rewards see unfinished answers. Raise {limit}, ask for shorter "
        "replies, or switch thinking off in `model.chat_template_kwargs`."
    )


def _collapsed_entropy(config: Config, first: Means, last: Means) -> str | None:
    before, now = first.get("actor/entropy", 0), last.get("actor/entropy", 1)
    has_collapsed = now < _COLLAPSED_ENTROPY and now < _COLLAPSED_SHARE * before
    if config.algorithm.is_supervised or not has_collapsed:
        return None
    return (
        f"Entropy has collapsed from {before:.2f} to {now:.2f}: the model has stopped exploring. Unless it has "
        "mastered the tasks, lower `optimizer.lr`, or try `algorithm.entropy_bonus` or `algorithm.kl_loss`."
    )


def _growing_gap(config: Config, first: Means, last: Means) -> str | None:
    before, now = first.get("actor/logprob_gap", 0), last.get("actor/logprob_gap", 0)
    has_grown = now > _ROUNDING_GAP and now > _GAP_GROWTH * before
    if not has_grown and now <= _LARGE_GAP:
        return None
    if last.get("rollout/staleness"):
        advice = "The sampler's weights are too old. Lower `optimizer.lr`, or the staleness that `sync` allows."
    else:
        advice = "The sampler should be on-policy, so it computes in another way. Try `model.dtype: float32`"
        advice += ", and check vLLM's flags." if config.rollout.engine == "vllm" else "."
    return f"The log-probability gap is {now:.3f}, and was {before:.3f} at first. {advice}"


def _trainer_idle(config: Config, last: Means) -> str | None:
    if not _can_idle(config):
        return None
    share = last.get("time/wait", 0) / last["time/step"]
    if share <= _MOST_OF_A_STEP:
        return None
    return (
        f"The trainer waits {share:.0%} of the time: sampling or your code is the slower side. Raise "
        f"`rollout.workers` for your code, or else `rollout.max_sequences` or `rollout.engines`.{_overlap(config)}"
    )


def _explorer_idle(config: Config, last: Means) -> str | None:
    if not _can_idle(config) or "time/rollout" not in last:
        return None
    share = last["time/rollout"] / last["time/step"]
    if 1 - share <= _MOST_OF_A_STEP:
        return None
    return (
        f"Sampling takes only {share:.0%} of a step: training is the slower side. Move devices to "
        f"`trainer.devices`, or raise `optimizer.micro_batch_tokens` if you have set it.{_overlap(config)}"
    )


def _can_idle(config: Config) -> bool:
    """Whether one side's wait leaves something unused. Sides that take turns on one device leave nothing."""
    rollout = config.rollout
    has_own_devices = bool(rollout.devices or rollout.vllm.devices or rollout.vllm.urls)
    has_two_sides = config.samples_and_trains and not config.algorithm.is_supervised
    return has_two_sides and (config.overlaps or has_own_devices)


def _overlap(config: Config) -> str:
    return "" if config.overlaps else " Try `sync.offset: 1` first."
