"""Algorithms as presets over a few parts."""

from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from tercet.config.base import Section

GROUP_RELATIVE = ("standardized", "centered", "leave_one_out", "soft_value", "best")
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


class AlgorithmConfig(Section):
    """The update rule. The defaults are GRPO's, and [a preset](algorithms.md) replaces some. What you set wins."""

    name: Literal[
        "grpo", "dr_grpo", "dapo", "gspo", "cispo", "sapo", "rloo", "reinforce_pp", "opmd", "ppo", "multi_step_grpo",
        "raft", "distill", "sft", "dpo", "mix",
    ] = Field("grpo", description="The preset.")  # fmt: skip
    advantage: str = Field("standardized", description="A [part](algorithms.md#parts), or `file.py:function`.")
    loss: str = Field("clip", description="Likewise.")
    aggregation: str = Field("token_mean", description="Likewise.")
    clip_low: float = Field(0.2, ge=0, le=1, description="Ratios are clipped below at 1 minus this.")
    clip_high: float = Field(0.2, ge=0, description="And above at 1 plus this.")
    sampler_correction: bool = Field(
        True, description="Weight each token by how much likelier it is than when sampled."
    )
    importance_cap: float = Field(2.0, ge=1, description="The largest such weight.")
    kl_loss: float = Field(0.0, ge=0, description="The factor of the KL to the untrained model, added to the loss.")
    kl_loss_estimator: str = Field("k3", description="`k1`, `k2`, `k3` or `file.py:function`.")
    kl_loss_weighted: bool = Field(
        True, description="Multiply it by the ratio, which gives `k1` and `k3` the KL's true gradient. Not for `k2`."
    )
    kl_penalty: float = Field(0.0, ge=0, description="The factor of that KL, taken from the reward.")
    kl_penalty_estimator: str = Field("k1", description="`k1`, `k2`, `k3` or `file.py:function`.")
    entropy_bonus: float = Field(0.0, ge=0, description="The factor of the entropy, taken from the loss.")
    passes: int = Field(1, ge=1, le=1000, description="Times that each batch is trained on.")
    minibatches: int = Field(1, ge=1, le=10_000, description="Updates in each pass, each on a share of the groups.")
    dynamic_sampling: bool = Field(False, description="Drop groups whose rewards are all equal.")
    refills: int = Field(0, ge=0, le=100, description="Rounds of other tasks, in place of those that filters drop.")
    overlong: float = Field(
        0.0, ge=0, le=1, description="The last share of `rollout.max_new_tokens`, over which a penalty grows to 1."
    )
    gamma: float = Field(1.0, ge=0, le=1, description="`returns` and `gae`: the discount for each token.")
    gae_lambda: float = Field(0.95, ge=0, le=1, description="`gae`: its λ.")
    value_weight: float = Field(0.1, ge=0, description="`gae`: the factor of the value loss.")
    value_clip: float = Field(0.2, gt=0, description="`gae`: how far a value may move in one batch.")
    value_lr: float = Field(1e-4, ge=0, description="`gae`: the value head's learning rate.")
    tau: float = Field(1.0, gt=0, description="`opmd` and `soft_value`: the strength of the regulariser.")
    sapo_positive: float = Field(1.0, gt=0, description="`sapo`: the gate's temperature for positive advantages.")
    sapo_negative: float = Field(1.05, gt=0, description="`sapo`: for the others.")
    dpo_beta: float = Field(0.1, gt=0, description="`dpo`: its β.")
    sft_weight: float = Field(0.0, ge=0, le=1, description="The share of the loss that comes from demonstrations.")
    teacher: str | None = Field(None, min_length=1, description="`distill`: a model with the same tokenizer.")

    @model_validator(mode="before")
    @classmethod
    def _on_top_of_its_preset(cls, data: Any) -> Any:
        data = {"name": data} if isinstance(data, str) else data
        return PRESETS.get(str(data.get("name")), {}) | data if isinstance(data, dict) else data

    @field_validator(*PARTS)
    @classmethod
    def _known_part(cls, value: str, info: ValidationInfo) -> str:
        if ":" not in value and value not in (known := PARTS[str(info.field_name)]):
            raise ValueError(f"it should be {', '.join(known)} or file.py:function, not '{value}'")
        return value

    @model_validator(mode="after")
    def _has_its_teacher(self) -> Self:
        if (self.advantage == "teacher") != bool(self.teacher):
            raise ValueError("`distill` needs a `teacher`, and no other algorithm takes one")
        return self

    @property
    def needs_reference(self) -> bool:
        """Whether the policy is compared with the model that the run began with."""
        return bool(self.kl_loss or self.kl_penalty or self.advantage == "preference")

    @property
    def is_supervised(self) -> bool:
        """Whether it learns from given replies rather than sampled ones."""
        return self.advantage in ("demonstration", "preference")

    @property
    def compares(self) -> bool:
        """Whether a group whose rewards are all equal teaches it nothing."""
        return self.advantage in GROUP_RELATIVE

    @property
    def uses_rewards(self) -> bool:
        return not self.is_supervised and self.advantage != "teacher"
