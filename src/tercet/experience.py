"""What is sampled, stored and trained on. docs/api.md describes the same records on the wire."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

TRAIN_TABLE = "train"
EVAL_TABLE = "eval"


@dataclass(eq=False)
class Experience:
    """One token sequence. Its three arrays have the same length."""

    tokens: NDArray[np.int32]
    mask: NDArray[np.uint8]  # 1 where the loss applies
    logprobs: NDArray[np.float32] | None = None  # the sampler's, where the mask is 1; None if nothing sampled it
    reward: float | None = None  # None is unscored, which is not zero
    rewards: dict[str, float | None] = field(default_factory=dict)
    version: int | None = None
    temperature: float = 1.0
    role: str | None = None  # "chosen" or "rejected" in a preference pair
    finish_reason: str | None = None
    episode: int = 0
    turn: int = 0
    info: dict[str, Any] = field(default_factory=dict)

    @property
    def prompt_length(self) -> int:
        """The number of tokens before the first one with a loss."""
        return int(self.mask.argmax()) if self.mask.any() else len(self.mask)


@dataclass(eq=False)
class Group:
    """The episodes of one task: the unit on the wire and in storage."""

    table: str
    id: str
    experiences: list[Experience]
    task_id: int | str | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # what rewards passed to log_metric
    error: str | None = None  # why the group is unscored, if a reward failed

    def episode_rewards(self) -> dict[int, float]:
        """The reward of each scored episode. An episode with several experiences has its last one's."""
        return {each.episode: each.reward for each in self.experiences if each.reward is not None}


@dataclass(eq=False)
class Batch:
    number: int
    groups: list[Group]
    # As they were when the batch was recorded, so that a replay repeats the step even if the config has changed.
    hyperparameters: dict[str, float]
