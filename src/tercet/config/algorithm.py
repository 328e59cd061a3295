"""Algorithms as presets over a few parts."""

from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from tercet.config.base import Section
from tercet.config.paths import FolderOrHubName, FunctionReference

# The advantages that compare the rewards within a group.
GROUP_RELATIVE = ("standardized", "centered", "leave_one_out", "soft_value", "best")
# The built-in values of each key that can also name a function of the user's own.
PARTS = {
    "advantage": (*GROUP_RELATIVE, "returns", "gae", "teacher", "demonstration", "preference"),
    "loss": ("clip", "sequence_mean_clip", "sequence_clip", "cispo", "sapo", "opmd", "likelihood"),
    "aggregation": ("token_mean", "episode_mean", "episode_sum", "constant"),
    "kl_loss_estimator": ("k1", "k2", "k3"),
    "kl_penalty_estimator": ("k1", "k2", "k3"),
}

# What each preset changes from the defaults below, which are GRPO's.
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"advantage": "centered", "aggregation": "constant"},
    "dapo": {"clip_high": 0.28, "dynamic_sampling": True, "refills": 8, "overlong": 0.2},
    "gspo": {"loss": "sequence_mean_clip", "aggregation": "episode_mean", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": {"loss": "cispo", "clip_high": 4.0},
    "sapo": {"loss": "sapo", "aggregation": "episode_mean"},
    "rloo": {"advantage": "leave_one_out", "loss": "sequence_clip", "aggregation": "episode_sum", "kl_penalty": 0.05},
    "reinforce_pp": {"advantage": "returns", "kl_penalty": 0.01},
    "opmd": {"advantage": "centered", "loss": "opmd", "sampler_correction": False},
    "ppo": {"advantage": "gae", "kl_penalty": 0.01},
    "multi_step_grpo": {"aggregation": "episode_mean"},
    "raft": {"advantage": "best", "loss": "likelihood", "sampler_correction": False},
    "distill": {"advantage": "teacher"},
    "sft": {"advantage": "demonstration", "loss": "likelihood", "sampler_correction": False},
    "dpo": {"advantage": "preference", "sampler_correction": False},
    "mix": {"sft_weight": 0.1},
}

# The values that older batches imply by not having recorded a setting.
UNRECORDED = {
    "importance_floor": 0.0,
    "importance_by_sequence": False,
    "importance_mask": False,
    "off_policy_mask": 0.0,
}


class AlgorithmConfig(Section):
    """The update rule. The defaults are GRPO's, and [a preset](algorithms.md) replaces some. What you set wins."""

    name: Literal[
        "grpo", "dr_grpo", "dapo", "gspo", "cispo", "sapo", "rloo", "reinforce_pp", "opmd", "ppo", "multi_step_grpo",
        "raft", "distill", "sft", "dpo", "mix",
    ] = Field("grpo", description="The algorithm: [a preset](algorithms.md) of this section's keys.")  # fmt: skip
    advantage: FunctionReference = Field(
        "standardized",
        description="The advantage estimator: a [built-in part](algorithms.md#parts), or your own `file.py:function`.",
    )
    loss: FunctionReference = Field(
        "clip",
        description="The policy loss of each token: a [built-in part](algorithms.md#parts), or your own "
        "`file.py:function`.",
    )
    aggregation: FunctionReference = Field(
        "token_mean",
        description="How the tokens' losses are averaged into one: a [built-in part](algorithms.md#parts), or your "
        "own `file.py:function`.",
    )
    clip_low: float = Field(
        0.2,
        ge=0,
        le=1,
        description="The lower clip range: the policy's probability ratio is clipped below at 1 minus this.",
    )
    clip_high: float = Field(
        0.2, ge=0, description="The upper clip range: the policy's probability ratio is clipped above at 1 plus this."
    )
    sampler_correction: bool = Field(
        True,
        description="Truncated importance sampling: weight each token by its probability under the trainer, divided "
        "by its probability when it was sampled.",
    )
    importance_cap: float = Field(
        2.0, ge=1, description="The largest importance weight that `algorithm.sampler_correction` gives a token."
    )
    importance_floor: float = Field(
        0.0, ge=0, le=1, description="The smallest importance weight that `algorithm.sampler_correction` gives a token."
    )
    importance_by_sequence: bool = Field(
        False, description="Give all tokens of a sequence one importance weight: the product of their own."
    )
    importance_mask: bool = Field(
        False,
        description="[Mask](algorithms.md#masking-what-the-sampler-got-wrong) a token or sequence whose importance "
        "weight is beyond the cap or the floor, instead of cutting the weight off there.",
    )
    off_policy_mask: float = Field(
        0.0,
        ge=0,
        description="Mask a sequence with a negative advantage if its tokens' log-probabilities are, on average, more "
        "than this below the sampler's. 0 switches it off.",
    )
    kl_loss: float = Field(
        0.0,
        ge=0,
        description="The coefficient of the KL divergence to the reference model, added to the loss. The reference is "
        "the model that the run began with.",
    )
    kl_loss_estimator: FunctionReference = Field(
        "k3", description="The KL estimator for `algorithm.kl_loss`: `k1`, `k2`, `k3` or `file.py:function`."
    )
    kl_loss_weighted: bool = Field(
        True,
        description="Multiply the KL loss by the policy's probability ratio, which gives `k1` and `k3` the KL's true "
        "gradient. `k2` has that gradient already, and is never multiplied.",
    )
    kl_penalty: float = Field(
        0.0,
        ge=0,
        description="The coefficient of the KL divergence to the reference model, subtracted from the reward.",
    )
    kl_penalty_estimator: FunctionReference = Field(
        "k1", description="The KL estimator for `algorithm.kl_penalty`: `k1`, `k2`, `k3` or `file.py:function`."
    )
    entropy_bonus: float = Field(
        0.0, ge=0, description="The coefficient of the policy's entropy, subtracted from the loss."
    )
    passes: int = Field(1, ge=1, le=1000, description="How many times each batch is trained on, as with PPO's epochs.")
    minibatches: int = Field(
        1, ge=1, le=10_000, description="Optimiser updates in each pass over a batch. Each takes a share of its groups."
    )
    dynamic_sampling: bool = Field(False, description="Drop groups whose rewards are all equal.")
    refills: int = Field(
        0,
        ge=0,
        le=100,
        description="How many rounds of other tasks may be sampled in a step, to replace the groups that filters drop.",
    )
    overlong: float = Field(
        0.0,
        ge=0,
        le=1,
        description="DAPO's penalty for long replies: it grows from 0 to 1 over this last share of "
        "`rollout.max_new_tokens`. An episode's longest reply counts. 0 switches it off.",
    )
    gamma: float = Field(
        1.0, ge=0, le=1, description="The discount factor for each token, in the `returns` and `gae` advantages."
    )
    gae_lambda: float = Field(
        0.95, ge=0, le=1, description="The λ of generalised advantage estimation, in the `gae` advantage."
    )
    value_weight: float = Field(0.1, ge=0, description="The coefficient of the value loss, with the `gae` advantage.")
    value_clip: float = Field(
        0.2,
        gt=0,
        description="The clip range of the value loss, with the `gae` advantage: how far a value may move in one "
        "batch.",
    )
    value_lr: float = Field(1e-4, ge=0, description="The learning rate of the value head, with the `gae` advantage.")
    tau: float = Field(
        1.0, gt=0, description="The strength of the regulariser, in the `opmd` loss and the `soft_value` advantage."
    )
    sapo_positive: float = Field(
        1.0, gt=0, description="The temperature of the `sapo` loss's soft gate, for tokens with a positive advantage."
    )
    sapo_negative: float = Field(
        1.05,
        gt=0,
        description="The temperature of the `sapo` loss's soft gate, for tokens whose advantage is not positive.",
    )
    dpo_beta: float = Field(
        0.1, gt=0, description="DPO's β. A higher one keeps the policy closer to the reference model."
    )
    sft_weight: float = Field(
        0.0, ge=0, le=1, description="The share of the loss that is an SFT loss on demonstrations, as in `mix`."
    )
    teacher: FolderOrHubName | None = Field(
        None,
        description="The teacher model for `distill`: a name on the Hub, or a folder. It must have the policy's "
        "tokenizer.",
    )

    @model_validator(mode="before")
    @classmethod
    def _on_top_of_its_preset(cls, data: Any) -> Any:
        if isinstance(data, str):  # `algorithm: dapo`
            data = {"name": data}
        if not isinstance(data, dict):
            return data
        preset = PRESETS.get(str(data.get("name")), {})
        return preset | data

    @field_validator(*PARTS)
    @classmethod
    def _known_part(cls, value: str, info: ValidationInfo) -> str:
        known = PARTS[str(info.field_name)]
        if ":" not in value and value not in known:
            raise ValueError(f"it should be {', '.join(known)} or file.py:function, not '{value}'")
        return value

    @model_validator(mode="after")
    def _has_its_teacher(self) -> Self:
        if (self.advantage == "teacher") != bool(self.teacher):
            raise ValueError("`distill` needs a `teacher`, and no other algorithm takes one")
        return self

    @model_validator(mode="after")
    def _has_importance_weights(self) -> Self:
        for key in ("importance_floor", "importance_by_sequence", "importance_mask"):
            if getattr(self, key) and not self.sampler_correction:
                raise ValueError(f"`{key}` changes the importance weights, and needs `sampler_correction: true`")
        return self

    @property
    def needs_reference(self) -> bool:
        """Whether the policy is compared with the model that the run began with."""
        return bool(self.kl_loss or self.kl_penalty or self.learns_from_pairs)

    @property
    def weights_kl_loss(self) -> bool:
        """Whether the KL loss is multiplied by the policy's probability ratio."""
        return self.kl_loss_weighted and self.kl_loss_estimator != "k2"

    @property
    def learns_from_pairs(self) -> bool:
        """Whether a row has a chosen and a rejected reply."""
        return self.advantage == "preference"

    @property
    def is_supervised(self) -> bool:
        """Whether it learns from given replies rather than sampled ones."""
        return self.advantage == "demonstration" or self.learns_from_pairs

    @property
    def compares(self) -> bool:
        """Whether a group whose rewards are all equal teaches it nothing."""
        return self.advantage in GROUP_RELATIVE

    @property
    def uses_rewards(self) -> bool:
        """Whether it learns from rewards, rather than from given replies or a teacher."""
        return not self.is_supervised and self.advantage != "teacher"
