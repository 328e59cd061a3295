"""Call reward functions the way TRL's GRPOTrainer does, one group at a time."""

import copy
import inspect
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from tercet.config import Config
from tercet.config.schema import RewardConfig
from tercet.errors import TercetError, did_you_mean
from tercet.tasks import Prompt, Row
from tercet.usercode import USER_ERRORS, describe_failure, load_function

BUILT_IN = {"math": "tercet.rewards.math:math_reward"}
_RESERVED_COLUMNS = ("prompt", "completion", "completion_ids")
# Keeps sums and variances finite in float32.
MAX_REWARD = 1e15


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' TrainerState that describe progress."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    num_train_epochs: int = 1
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


@dataclass(frozen=True)
class Sample:
    text: str
    tokens: list[int]
    finish_reason: str


@dataclass
class Scores:
    """One entry in each list for each sample."""

    totals: list[float | None]
    by_function: list[dict[str, float | None]]
    extras: list[dict[str, Any]]
    metrics: dict[str, float] = field(default_factory=dict)
    error: str | None = None


class _Reward:
    def __init__(self, config: RewardConfig) -> None:
        if ":" not in config.fn and config.fn not in BUILT_IN:
            raise TercetError(
                f"rewards: '{config.fn}' is not built in.{did_you_mean(config.fn, BUILT_IN)} "
                "Name your own as file.py:function or package.module:function."
            )
        self.config = config
        self.function = load_function(BUILT_IN.get(config.fn, config.fn), "rewards")
        self.wants_finish_reasons = "finish_reasons" in _parameters(self.function)

    async def __call__(self, arguments: dict[str, Any], count: int) -> list[float | None]:
        result = self.function(**arguments)
        if inspect.isawaitable(result):
            result = await result
        if not isinstance(result, Iterable) or isinstance(result, str | dict):
            raise TypeError(f"it should return a list with one number or None for each completion, not {result!r:.80}")
        values = [_as_score(value) for value in result]
        if len(values) != count:
            raise ValueError(f"it returned {len(values)} rewards for {count} completions")
        return values


class Scorer:
    """The config's rewards. Creating one imports the user's code."""

    def __init__(self, config: Config) -> None:
        self._rewards = [_Reward(reward) for reward in config.rewards]
        self._answer_column = config.tasks.answer or "answer"

    async def score(self, prompt: Prompt, row: Row, samples: list[Sample], state: TrainerState) -> Scores:
        """If any function fails, the whole group is unscored: a partial sum would pass for a low reward."""
        count = len(samples)
        scores = Scores([None] * count, [{} for _ in samples], [{} for _ in samples])
        logged: defaultdict[str, list[float]] = defaultdict(list)

        def log_metric(name: str, value: float) -> None:
            if abs(value) <= MAX_REWARD:  # false for NaN too
                logged[str(name)].append(float(value))

        def log_extra(column: str, values: Iterable[Any]) -> None:
            for extra, value in zip(scores.extras, values, strict=False):
                extra[str(column)] = _as_plain_data(value)

        shared = {"trainer_state": state, "log_metric": log_metric, "log_extra": log_extra}
        for reward in self._rewards:
            try:
                values = await reward(self._arguments(reward, prompt, row, samples) | shared, count)
            except USER_ERRORS as error:
                scores.error = f"The reward '{reward.config.label}' failed:\n{describe_failure(error)}"
                scores.totals = [None] * count
                return scores
            for index, value in enumerate(values):
                scores.by_function[index][reward.config.label] = value
                if value is not None:
                    scores.totals[index] = (scores.totals[index] or 0.0) + reward.config.weight * value
        scores.metrics = {name: statistics.fmean(values) for name, values in logged.items()}
        return scores

    def _arguments(self, reward: _Reward, prompt: Prompt, row: Row, samples: list[Sample]) -> dict[str, Any]:
        columns = {name: value for name, value in row.items() if name not in _RESERVED_COLUMNS}
        if self._answer_column in row and ("answer" not in row or reward.config.fn in BUILT_IN):
            columns["answer"] = row[self._answer_column]
        arguments = {name: [value] * len(samples) for name, value in columns.items()}
        arguments["prompts"] = [copy.deepcopy(prompt) for _ in samples]
        arguments["completions"] = [
            sample.text if isinstance(prompt, str) else [{"role": "assistant", "content": sample.text}]
            for sample in samples
        ]
        arguments["completion_ids"] = [list(sample.tokens) for sample in samples]
        if reward.wants_finish_reasons:
            arguments["finish_reasons"] = [sample.finish_reason for sample in samples]
        return arguments


def _parameters(function: Callable[..., Any]) -> Iterable[str]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # a function written in C may have no signature
        return ()


def _as_score(value: Any) -> float | None:
    if isinstance(value, str):
        raise TypeError(f"it returned the text {value!r:.40} in place of a number")
    if value is None or math.isnan(score := float(value)):  # TRL treats NaN as None
        return None
    if abs(score) > MAX_REWARD:
        raise ValueError(f"it returned {score}; rewards should be between -{MAX_REWARD:g} and {MAX_REWARD:g}")
    return score


def _as_plain_data(value: Any) -> Any:
    """What JSON and msgpack can both hold: other objects, NaN and huge integers become text."""
    text = json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))
    return json.loads(text, parse_constant=str, parse_int=lambda digits: int(digits) if len(digits) < 19 else digits)
