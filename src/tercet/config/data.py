"""The keys for tasks, held-out tasks, and the functions that score them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import Field, JsonValue, field_validator, model_validator

from tercet.config.base import MAX_SAMPLES, MAX_TEMPERATURE, MIN_TEMPERATURE, Section

_INHERITED = ("prompt", "answer", "map", "system", "template")


class Source(Section):
    """A list. Each takes `prompt`, `answer`, `map`, `system` and `template` from above, unless it sets them."""

    path: Path | None = Field(None, description="A JSONL, JSON, CSV, TSV or Parquet file, or a folder or glob of them.")
    dataset: str | None = Field(None, min_length=1, description="Instead: a Hugging Face data set, by name or folder.")
    subset: str | None = Field(None, description="Its configuration, if it has several.")
    split: str | None = Field(None, description="Its split. Unset: `train`, or `test` for held-out tasks.")
    reasoning_gym: str | None = Field(None, min_length=1, description="Instead: a generator of reasoning-gym.")
    args: dict[str, JsonValue] = Field(default_factory=dict, description="Its settings, such as `size` and `seed`.")
    limit: int | None = Field(None, ge=1, description="Use only this many tasks, from the top.")
    prompt: str | None = Field(None, description="The column with the prompt: text, or messages. Unset: `prompt`.")
    answer: str | None = Field(
        None, description="The gold answer's column. Unset: `answer`, `reward_model.ground_truth` or `solution`."
    )
    map: str | None = Field(None, description="`file.py:function` that takes a row and returns columns to add to it.")
    system: str | None = Field(None, description="A system prompt, for prompts that have none.")
    template: str | None = Field(None, description="Makes the prompt from columns, as in `Solve: {{ question }}`.")
    name: str | None = Field(None, pattern=r"^[\w.-]{1,80}$", description="In `sets`: its name. Unset: from its file.")
    weight: float | None = Field(None, gt=0, le=1e12, description="In `tasks.sets`: its share. Unset: by size.")
    demonstrations: bool = Field(False, description="In `tasks.sets`: rows to imitate, for `algorithm.name: mix`.")

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if sum(map(bool, (self.path, self.dataset, self.reasoning_gym, getattr(self, "sets", None)))) > 1:
            raise ValueError("give only one of `path`, `dataset`, `reasoning_gym` and `sets`")
        if self.template and "{{" not in self.template:
            raise ValueError("`template` names no column; write one in double braces, as in {{ question }}")
        return self

    @property
    def origin(self) -> str:
        return str(self.path or self.dataset or self.reasoning_gym or "")

    @property
    def label(self) -> str:
        parts = [part for part in Path(self.origin).parts if "*" not in part and "?" not in part]
        return self.name or parts[-1].partition(".")[0]

    def under(self, *parents: "Source") -> "Source":
        """With the keys that it inherits, from the nearest parent that sets them."""
        settings = {key: getattr(self, key) for key in Source.model_fields}
        for parent in parents:
            settings |= {key: getattr(parent, key) for key in _INHERITED if settings[key] is None}
        return Source(**settings)


def _check_sets(sets: Sequence[Source]) -> None:
    if not all(each.origin for each in sets):
        raise ValueError("each of `sets` needs a `path`, `dataset` or `reasoning_gym`")
    labels = [each.label for each in sets]
    if twice := next((label for label in labels if labels.count(label) > 1), None):
        raise ValueError(f"two of `sets` are called '{twice}'; give one a `name`")
    if len({each.weight is None for each in sets}) > 1:
        raise ValueError("give all of `sets` a `weight`, or none")


class TasksConfig(Source):
    """The training tasks. [Data](data.md) describes the files."""

    sets: list[Source] = Field(default_factory=list, max_length=256)
    chat: bool = Field(True, description="Send a text prompt as one user message. `false` sends the raw text.")
    per_step: int = Field(4, ge=1, le=10_000, description="Tasks, and so groups, in one step.")
    shuffle: bool = Field(True, description="Take the tasks in a new seeded order each epoch, not in file order.")
    target_pass_rate: float | None = Field(
        None, gt=0, lt=1, description="Prefer tasks whose measured pass rate is near this, such as 0.5."
    )
    pass_reward: float = Field(1.0, description="The least reward that passes, for that and for pass@k.")
    max_prompt_tokens: int | None = Field(
        None, ge=1, lt=1 << 31, description="Longer prompts are dropped and counted. Unset: the model's context."
    )

    @model_validator(mode="after")
    def _whole_sets(self) -> Self:
        _check_sets(self.sets)
        return self


class EvalConfig(Source):
    """Optional held-out tasks, read like the training tasks and scored by the same rewards."""

    sets: list[Source] = Field(default_factory=list, max_length=256)
    every: int | None = Field(
        None, ge=1, description="Steps between evaluations. The start and the end always get one."
    )
    samples: int = Field(1, ge=1, le=MAX_SAMPLES, description="Replies to each task: the k of mean@k and pass@k.")
    temperature: float = Field(0.0, ge=0, le=MAX_TEMPERATURE, description="0 is greedy.")

    @field_validator("temperature")
    @classmethod
    def _greedy_or_warm(cls, value: float) -> float:
        if 0 < value < MIN_TEMPERATURE:
            raise ValueError(f"it should be 0, or at least {MIN_TEMPERATURE}")
        return value

    @model_validator(mode="after")
    def _has_tasks(self) -> Self:
        if not (self.origin or self.sets):
            raise ValueError("the key 'path' is missing")
        _check_sets(self.sets)
        return self


class FunctionConfig(Section):
    """A list, applied in order. [Rewards](rewards.md#filters-and-shaping) has the details."""

    fn: str = Field(description="A built-in, `file.py:function` or `package.module:function`.")
    args: dict[str, JsonValue] = Field(
        default_factory=dict, description="Keywords for a class or a factory, or else for each call."
    )

    @property
    def label(self) -> str:
        return self.fn.rpartition(":")[2]


class RewardConfig(FunctionConfig):
    """A list. A sample's reward is the weighted sum over the [functions](rewards.md) that apply to it."""

    weight: float = Field(1.0, ge=-1e6, le=1e6, description="Its factor in the sum.")
    name: str | None = Field(None, min_length=1, description="Its name in metrics. Unset: the function's name.")

    @property
    def label(self) -> str:
        return self.name or super().label
