"""Errors that a user can act on. They are shown as one message, without a traceback."""

import difflib
from collections.abc import Iterable
from pathlib import Path

# A service that exits with this code has named the cause, and starting it again would not help.
EXIT_ERROR = 2
# A code of its own, because the message may not fit on the disk either.
EXIT_DISK_FULL = 3
EXIT_REPLACED = 4
DISK_FULL = "The disk that holds the run folder is full. Free some space and run again to resume."
TO_SAVE_MEMORY = (
    "In the trainer: lower `optimizer.micro_batch_tokens`, set `optimizer.gradient_checkpointing`, `model.lora` "
    "and with it `model.quantize`, or on a GPU `optimizer.offload`, or raise `trainer.ranks`. In an explorer: lower "
    "`rollout.max_sequences`. If they share a GPU under vLLM: lower `rollout.vllm.memory_fraction`."
)
OUT_OF_MEMORY = f"Out of memory. {TO_SAVE_MEMORY} `tercet check` estimates what is needed."


class TercetError(Exception):
    """The message names the cause and, where there is one, the fix."""


class LocalError(TercetError):
    """This process cannot take part. The run itself is fine."""


class ReplacedError(LocalError):
    """This process has been fenced off by a newer one."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch words it differently for each device."""
    text = str(error).lower()
    phrases = ("out of memory", "can't allocate memory", "cublas_status_alloc_failed")
    return isinstance(error, MemoryError) or any(phrase in text for phrase in phrases)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no choice is close."""
    by_folded = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(word.casefold(), by_folded)
    close.sort(key=lambda choice: sorted(choice) != sorted(word.casefold()))  # swapped letters first
    return f" Did you mean '{by_folded[close[0]]}'?" if close else ""


def similar_file(path: Path) -> str:
    return did_you_mean(path.name, (other.name for other in path.parent.glob("*")))


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
