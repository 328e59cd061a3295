"""Score one group: its rewards, then its filters, then its shaping."""

import copy
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tercet.config import Config
from tercet.data.tasks import Messages, Prompt, Row, gold_answer
from tercet.rewards import text
from tercet.rewards.forms import Function, Replies
from tercet.usercode import USER_ERRORS, describe_failure

_TEXT = "tercet.rewards.text:"
REWARDS = {
    "math": "tercet.rewards.math:math_reward",
    **{name: _TEXT + name for name in ("exact_match", "regex", "countdown", "length_penalty", "reasoning_gym")},
    "reward_model": "tercet.rewards.models:RewardModel",
    "judge": "tercet.rewards.models:Judge",
}
FILTERS = {name: _TEXT + name for name in ("has_signal", "finished")}
SHAPING = {"clip": _TEXT + "clip"}
UNSHAPED = "unshaped"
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
    messages: Messages | None = None  # all that followed the prompt, if that is more than the text
    reward: float | None = None  # from its workflow


@dataclass
class Scores:
    """One entry in each list for each sample."""

    totals: list[float | None]
    by_function: list[dict[str, float | None]]
    extras: list[dict[str, Any]]
    metrics: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    filtered: str | None = None  # why the group should be dropped


class Scorer:
    """The config's functions. Creating one imports the user's code."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._rewards = [(Function(each, "rewards", REWARDS), each.weight) for each in config.rewards]
        self._filters = [Function(each, "filters", FILTERS) for each in config.filters]
        self._shaping = [Function(each, "shaping", SHAPING) for each in config.shaping]

    async def score(
        self,
        prompt: Prompt,
        row: Row,
        samples: list[Sample],
        state: TrainerState,
        *,
        answer_column: str | None = None,
        training: bool = False,
    ) -> Scores:
        """If any function fails, the whole group is unscored: a partial sum would pass for a low reward."""
        count = len(samples)
        from_workflow = [{} if each.reward is None else {"workflow": each.reward} for each in samples]
        scores = Scores(
            [each.reward for each in samples], [dict(each) for each in from_workflow], [{} for _ in samples]
        )
        logged: defaultdict[str, list[float]] = defaultdict(list)
        replies = partial(_replies, prompt, row, answer_column, samples, scores, _hooks(state, scores, logged))
        failing = ""
        try:
            for function, weight in self._rewards:
                failing = f"reward '{function.label}'"
                for index, result in enumerate(_one_each(await function(replies()), count)):
                    scores.by_function[index][function.label] = value = _from_result(result, function.label, logged)
                    if value is not None:
                        scores.totals[index] = (scores.totals[index] or 0.0) + weight * value
            for function in self._filters if training else ():
                failing = f"filter '{function.label}'"
                _apply_filter(scores, await function(replies()))
            if training:
                self._apply_algorithm(scores, samples)
            for function in self._shaping if training else ():
                failing = f"shaping '{function.label}'"
                _reshape(scores, [as_score(each) for each in _one_each(await function(replies()), count)])
        except USER_ERRORS as error:
            scores.error = f"The {failing} failed:\n{describe_failure(error)}"
            scores.totals, scores.filtered = [None] * count, None
            return scores
        scores.metrics = {name: statistics.fmean(values) for name, values in logged.items()}
        return scores

    def _apply_algorithm(self, scores: Scores, samples: list[Sample]) -> None:
        """DAPO's two steps. The filter comes first, or any difference in length would count as signal."""
        algorithm, limit = self._config.algorithm, self._config.rollout.max_new_tokens
        if algorithm.dynamic_sampling and not text.has_signal(scores.totals):
            scores.filtered = scores.filtered or "no_signal"
        if algorithm.overlong:
            penalties = text.length_penalty(limit, limit * (1 - algorithm.overlong))([each.tokens for each in samples])
            _reshape(scores, [(total or 0) + each for total, each in zip(scores.totals, penalties, strict=True)])


def _hooks(state: TrainerState, scores: Scores, logged: defaultdict[str, list[float]]) -> dict[str, Any]:
    def log_metric(name: str, value: float) -> None:
        if abs(value) <= MAX_REWARD:  # false for NaN too
            logged[str(name)].append(float(value))

    def log_extra(column: str, values: Iterable[Any]) -> None:
        for extra, value in zip(scores.extras, values, strict=False):
            extra[str(column)] = as_plain_data(value)

    return {"trainer_state": state, "log_metric": log_metric, "log_extra": log_extra}


def _replies(
    prompt: Prompt, row: Row, answer_column: str | None, samples: list[Sample], scores: Scores, hooks: dict[str, Any]
) -> Replies:
    """Made anew for each function, which may change what it is given."""
    columns, gold = (
        {name: value for name, value in row.items() if name not in _RESERVED_COLUMNS},
        gold_answer(row, answer_column),
    )
    if answer_column and gold is not None:
        columns.setdefault("answer", gold)
    keywords = {name: [value] * len(samples) for name, value in columns.items()} | hooks
    keywords["prompts"] = [copy.deepcopy(prompt) for _ in samples]
    keywords["completions"] = [
        each.text
        if isinstance(prompt, str)
        else copy.deepcopy(each.messages) or [{"role": "assistant", "content": each.text}]
        for each in samples
    ]
    keywords["completion_ids"] = [list(each.tokens) for each in samples]
    on_request = {
        "finish_reasons": [each.finish_reason for each in samples],
        "rewards": list(scores.totals),
        "row": row,
    }
    return Replies(keywords, on_request, [each.text for each in samples], gold, row)


def _one_each(result: Any, count: int) -> list[Any]:
    if not isinstance(result, Iterable) or isinstance(result, str | dict):
        raise TypeError(f"it should return a list with one number or None for each completion, not {result!r:.80}")
    if len(values := list(result)) != count:
        raise ValueError(f"it returned {len(values)} rewards for {count} completions")
    return values


def _from_result(result: Any, label: str, logged: defaultdict[str, list[float]]) -> float | None:
    """A dict has a `score`, and its other numbers are logged."""
    if not isinstance(result, Mapping):
        return as_score(result)
    if "score" not in result:
        raise ValueError(f"it returned a dict with no 'score', only {', '.join(map(str, result)):.200}")
    for name, value in result.items():
        if name != "score" and isinstance(value, int | float) and abs(value) <= MAX_REWARD:
            logged[f"{label}/{name}"].append(float(value))
    return as_score(result["score"])


def _apply_filter(scores: Scores, verdict: Any) -> None:
    verdict = verdict.tolist() if hasattr(verdict, "tolist") else verdict
    if isinstance(verdict, bool):
        scores.filtered = scores.filtered or (None if verdict else "filtered")
    elif isinstance(verdict, list | tuple) and len(verdict) == len(scores.totals):
        _reshape(scores, [total if keep else None for total, keep in zip(scores.totals, verdict, strict=True)])
    else:
        raise TypeError(f"it should return True or False, for the group or for each completion, not {verdict!r:.80}")


def _reshape(scores: Scores, totals: list[float | None]) -> None:
    """What is unscored stays so."""
    for index, (before, after) in enumerate(zip(scores.totals, totals, strict=True)):
        scores.by_function[index].setdefault(UNSHAPED, before)
        scores.totals[index] = None if before is None else after


def as_score(value: Any) -> float | None:
    if isinstance(value, str):
        raise TypeError(f"it returned the text {value!r:.40} in place of a number")
    if value is None or math.isnan(score := float(value)):  # TRL treats NaN as None
        return None
    if abs(score) > MAX_REWARD:
        raise ValueError(f"it returned {score}; rewards should be between -{MAX_REWARD:g} and {MAX_REWARD:g}")
    return score


def as_plain_data(value: Any) -> Any:
    """What JSON and msgpack can both hold: other objects, NaN and huge integers become text."""
    encoded = json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))
    return json.loads(encoded, parse_constant=str, parse_int=lambda digits: int(digits) if len(digits) < 19 else digits)
