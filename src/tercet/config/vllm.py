"""The keys of the vLLM engine."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from tercet.config.base import Section

SHARED_FRACTION, OWN_FRACTION = 0.3, 0.85

Gpus = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1, max_length=64)]


class VllmConfig(Section):
    """For `rollout.engine: vllm`. [vLLM](vllm.md) explains them."""

    python: Path | None = Field(
        None, description="A Python that has vLLM. Unset: the one from `tercet install-vllm`, or else this one."
    )
    devices: list[Gpus] = Field(
        default_factory=list,
        max_length=64,
        description="A server for each list of GPUs, tensor-parallel over them, as in `[[0, 1], [2, 3]]`.",
    )
    urls: list[Annotated[str, Field(pattern=r"^https?://[^\s/]+")]] = Field(
        default_factory=list, max_length=64, description="Instead: servers that you have started."
    )
    memory_fraction: float | None = Field(
        None,
        gt=0,
        le=1,
        description=f"A server's share of its GPUs. Unset: {OWN_FRACTION} with `devices`, else {SHARED_FRACTION}.",
    )
    sleep: bool = Field(False, description="Free the servers' GPU memory while the trainer works.")
    context: int | None = Field(
        None,
        ge=2,
        description="The most tokens in a prompt and reply. Unset: the model's, or as many as fit in memory.",
    )
    args: list[str] = Field(default_factory=list, description="More of vLLM's flags, such as `--enforce-eager`.")
    start_timeout_s: float = Field(900.0, gt=0, description="How long a server may take to start, or to load weights.")

    @model_validator(mode="after")
    def _started_or_given(self) -> Self:
        if self.urls and (self.python or self.devices or self.memory_fraction or self.context or self.args):
            raise ValueError("servers at `urls` have their own Python, devices, memory, context and flags")
        if len(set(self.urls)) < len(self.urls):
            raise ValueError("`urls` names a server twice")
        return self

    @property
    def fraction(self) -> float:
        return self.memory_fraction or (OWN_FRACTION if self.devices else SHARED_FRACTION)
