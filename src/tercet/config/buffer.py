"""The config's `buffer` section."""

from typing import Annotated, Literal

from pydantic import Field

from tercet.config.base import MAX_STEPS, Section
from tercet.config.paths import InputPath


class BufferConfig(Section):
    """The buffer's storage. [The buffer](buffer.md) explains tables, policies and train-only runs."""

    url: str | None = Field(
        None,
        pattern=r"^postgres(ql)?(\+psycopg)?://",
        description="The ledger's database, as `postgresql://user@host/database`. It must be for this run alone. "
        "Unset: SQLite in `run_dir`.",
    )
    retention: int | None = Field(
        None,
        ge=0,
        description="How many groups to keep in each table after they have been used. Those that recovery needs stay "
        "too. Unset: all.",
    )
    capacity: int | None = Field(
        None, ge=1, description="The number of unread groups in a table at which gRPC writers wait. Unset: no limit."
    )
    vocab_size: int | None = Field(
        None,
        ge=1,
        description="The vocabulary size: groups with a token id from this one up are refused. Unset: the model's.",
    )
    source: InputPath | None = Field(
        None, description="With `mode: train`: another run's folder, whose groups are copied in to be trained on."
    )
    tables: dict[str, Annotated[float, Field(gt=0, le=1e9)]] = Field(
        default_factory=lambda: {"train": 1.0},
        min_length=1,
        max_length=64,
        description="With `mode: train`: the tables to train on, each with its share of a batch.",
    )
    policy: Literal["fifo", "replay", "priority"] = Field(
        "fifo",
        description="With `mode: train`: which groups make a batch. `fifo` takes unread ones, oldest first; `replay` "
        "the least used; `priority` those with the highest version less uses.",
    )
    max_uses: int = Field(
        4,
        ge=1,
        le=MAX_STEPS,
        description="With `mode: train`: the most batches that the `replay` and `priority` policies put one group in.",
    )
