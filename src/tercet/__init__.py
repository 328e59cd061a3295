"""Reinforcement-learning fine-tuning for language models. The names here are the public Python API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tercet.cli.leaks.finder import Suspect, check_memory_leaks
    from tercet.client import AsyncBufferReader, AsyncBufferWriter, BufferReader, BufferWriter, EndOfDataError
    from tercet.errors import TercetError
    from tercet.experience import Batch, Experience, Group
    from tercet.serve_client import AsyncClient, Client
    from tercet.workflows.environments import GymEnvironment
    from tercet.workflows.episodes import Episode, Model, PromptTooLongError, Task

__version__ = "0.1.0"
__all__ = [
    "AsyncBufferReader",
    "AsyncBufferWriter",
    "AsyncClient",
    "Batch",
    "BufferReader",
    "BufferWriter",
    "Client",
    "EndOfDataError",
    "Episode",
    "Experience",
    "Group",
    "GymEnvironment",
    "Model",
    "PromptTooLongError",
    "Suspect",
    "Task",
    "TercetError",
    "check_memory_leaks",
]
_MODULES = {
    **dict.fromkeys(("AsyncClient", "Client"), "serve_client"),
    **dict.fromkeys(("Episode", "Model", "PromptTooLongError", "Task"), "workflows.episodes"),
    **dict.fromkeys(("Suspect", "check_memory_leaks"), "cli.leaks.finder"),
    "GymEnvironment": "workflows.environments",
}


def __getattr__(name: str) -> Any:
    """Imported on first use, because `tercet --help` imports this module too."""
    if name not in __all__:
        raise AttributeError(f"module 'tercet' has no attribute '{name}'")
    return getattr(importlib.import_module(f"tercet.{_MODULES.get(name, 'client')}"), name)
