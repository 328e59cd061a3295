"""The keys of serve mode."""

from typing import Self

from pydantic import Field, model_validator

from tercet.config.base import MAX_TEMPERATURE, MIN_TEMPERATURE, Section
from tercet.config.paths import InputPath

SERVE_STALENESS = 8  # the default of `sync.max_staleness` in serve mode


class ServeSamplingConfig(Section):
    """Each key that is set replaces what requests ask for. Training needs a temperature above 0, and no cut-off."""

    temperature: float | None = Field(
        None,
        ge=MIN_TEMPERATURE,
        le=MAX_TEMPERATURE,
        description="The sampling temperature for every request. Unset: each request's own.",
    )
    top_p: float | None = Field(
        None,
        gt=0,
        le=1,
        description="The `top_p` for every request; 1 samples from the whole distribution. Unset: each request's own.",
    )
    top_k: int | None = Field(
        None,
        ge=0,
        description="The `top_k` for every request; 0 samples from the whole distribution. Unset: each request's own.",
    )


class AutoCommitConfig(Section):
    """Commit without being asked, when either condition holds. Only complete groups count, and only they are taken."""

    episodes: int | None = Field(None, ge=1, description="Commit a batch once this many rewarded episodes are waiting.")
    every_s: float | None = Field(
        None, gt=0, description="Commit a batch once the oldest rewarded episode has waited this many seconds."
    )

    @model_validator(mode="after")
    def _has_a_condition(self) -> Self:
        if not (self.episodes or self.every_s):
            raise ValueError("give `episodes`, `every_s` or both")
        return self


class ServeConfig(Section):
    """The endpoint of `tercet serve`. [Serve mode](serve.md) explains it."""

    host: str = Field(
        "127.0.0.1",
        min_length=1,
        description="The address that the HTTP endpoint listens on. Anything but loopback needs a "
        "[token](security.md).",
    )
    port: int = Field(
        0,
        ge=0,
        le=65535,
        description="The port of the HTTP endpoint. 0 takes a free one, and keeps it over restarts if it can.",
    )
    tls_cert: InputPath | None = Field(
        None, description="A PEM file with the certificate chain for HTTPS. It needs `serve.tls_key`."
    )
    tls_key: InputPath | None = Field(None, description="A PEM file with the private key of `serve.tls_cert`.")
    model_name: str | None = Field(
        None, min_length=1, description="The model's name in API responses. Unset: taken from `model.path`."
    )
    separate_reasoning: bool = Field(
        False,
        description="Leave a reply's [reasoning](chat.md#reasoning) out of `content`, so that it is only in "
        "`reasoning_content`. A request's own `separate_reasoning` overrides it.",
    )
    max_pending: int = Field(
        1024, ge=1, description="The most replies that may be queued or under way. Past that, requests get HTTP 429."
    )
    max_body_bytes: int = Field(
        8 << 20, ge=1024, le=64 << 20, description="The largest request body, in bytes. A larger one gets HTTP 413."
    )
    expire_s: float = Field(
        86400.0, gt=0, description="Seconds that a completion waits for feedback before it is deleted."
    )
    group_size: int = Field(
        1, ge=1, description="The number of episodes of one task that make a group complete for `serve.auto_commit`."
    )
    group_timeout_s: float = Field(
        300.0,
        gt=0,
        description="Seconds after which a group with fewer than `serve.group_size` episodes counts as complete.",
    )
    baseline: float | None = Field(
        None,
        ge=-1e15,
        le=1e15,
        description="The baseline that is subtracted from the reward of an episode that is alone in its group. Unset: "
        "it follows recent rewards.",
    )
    sampling: ServeSamplingConfig = ServeSamplingConfig()
    auto_commit: AutoCommitConfig | None = None

    @model_validator(mode="after")
    def _whole_pair(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("give both `tls_cert` and `tls_key`, or neither")
        return self
