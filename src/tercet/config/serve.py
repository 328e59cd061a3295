"""The keys of serve mode."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from tercet.config.base import MAX_TEMPERATURE, MIN_TEMPERATURE, Section

SERVE_STALENESS = 8


class ServeSamplingConfig(Section):
    """Each key that is set replaces what requests ask for. Training needs a temperature above 0, and no cut-off."""

    temperature: float | None = Field(None, ge=MIN_TEMPERATURE, le=MAX_TEMPERATURE, description="Such as 1.")
    top_p: float | None = Field(None, gt=0, le=1, description="1 switches the cut-off off.")
    top_k: int | None = Field(None, ge=0, description="0 switches the cut-off off.")


class AutoCommitConfig(Section):
    """Commit without being asked, when either condition holds. Only complete groups count, and only they are taken."""

    episodes: int | None = Field(None, ge=1, description="Once this many episodes are waiting.")
    every_s: float | None = Field(None, gt=0, description="Once the oldest of them has waited this long.")

    @model_validator(mode="after")
    def _has_a_condition(self) -> Self:
        if not (self.episodes or self.every_s):
            raise ValueError("give `episodes`, `every_s` or both")
        return self


class ServeConfig(Section):
    """The endpoint of `tercet serve`. [Serve mode](serve.md) explains it."""

    host: str = Field("127.0.0.1", min_length=1, description="Anything but loopback needs a [token](security.md).")
    port: int = Field(0, ge=0, le=65535, description="0 takes a free one, and keeps it over restarts if it can.")
    tls_cert: Path | None = Field(None, description="A PEM certificate chain, to serve HTTPS.")
    tls_key: Path | None = Field(None, description="Its key.")
    model_name: str | None = Field(None, min_length=1, description="The name in replies. Unset: from `model.path`.")
    max_pending: int = Field(1024, ge=1, description="Choices under way or queued, past which requests get 429.")
    max_body_bytes: int = Field(8 << 20, ge=1024, le=64 << 20, description="A larger request gets 413.")
    expire_s: float = Field(86400.0, gt=0, description="How long a completion waits for feedback.")
    group_size: int = Field(1, ge=1, description="Episodes of one task that make a group complete for `auto_commit`.")
    group_timeout_s: float = Field(300.0, gt=0, description="After this long, a smaller group counts as complete.")
    baseline: float | None = Field(
        None, ge=-1e15, le=1e15, description="What a lone episode's reward is compared with. Unset: recent rewards."
    )
    sampling: ServeSamplingConfig = ServeSamplingConfig()
    auto_commit: AutoCommitConfig | None = None

    @model_validator(mode="after")
    def _whole_pair(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("give both `tls_cert` and `tls_key`, or neither")
        return self
