"""Reinforcement-learning fine-tuning for language models. The names here are the public Python API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tercet.client import AsyncBufferReader, AsyncBufferWriter, BufferReader, BufferWriter, EndOfDataError
    from tercet.errors import TercetError
    from tercet.experience import Batch, Experience, Group

__version__ = "0.1.0"
__all__ = [
    "AsyncBufferReader",
    "AsyncBufferWriter",
    "Batch",
    "BufferReader",
    "BufferWriter",
    "EndOfDataError",
    "Experience",
    "Group",
    "TercetError",
]


def __getattr__(name: str) -> Any:
    """Imported on first use, because `tercet --help` imports this module too."""
    if name not in __all__:
        raise AttributeError(f"module 'tercet' has no attribute '{name}'")
    return getattr(importlib.import_module("tercet.client"), name)
