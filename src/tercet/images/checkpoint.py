"""What a checkpoint's files say about images, without importing transformers or loading anything."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from tercet.config.model import ModelConfig

_IMAGE_FILES = ("processor_config.json", "preprocessor_config.json")
_PROCESSOR_FILES = (*_IMAGE_FILES, "video_preprocessor_config.json")


def why_blind(config: ModelConfig) -> str | None:
    """Why the model cannot be given images, as a clause. None if it can, or if this host does not have it."""
    description = _read(_file(config, "config.json"))
    if not description:
        return None
    if not description.get("vision_config"):
        return f"{config.path} reads only text: its config.json describes no vision tower"
    if not any(_file(config, name) for name in _IMAGE_FILES):
        return f"{config.path} has a vision tower, but no image processor. Save its processor beside it"
    return None


def image_token(config: ModelConfig) -> int | None:
    """The id of an image's placeholders, if the model's config.json gives it."""
    description = _read(_file(config, "config.json"))
    token: int | None = description.get("image_token_id", description.get("image_token_index"))
    return token


def processors_template(config: ModelConfig) -> str | None:
    """The chat template that only the processor has. Newer checkpoints have one file for it and the tokenizer."""
    if whole_model(config)[0] != config.path or why_blind(config):
        return None
    return _read(_file(config, "chat_template.json")).get("chat_template")


def whole_model(config: ModelConfig) -> tuple[str, str | None]:
    """The name and the revision of the model that has the processor. For an adapter, that is its base model."""
    adapter_file = Path(config.path) / "adapter_config.json"
    if not adapter_file.is_file():
        return config.path, config.revision
    adapter = _read(adapter_file)
    return str(adapter.get("base_model_name_or_path")), adapter.get("revision")


def copy_processor_files(config: ModelConfig, folder: Path) -> None:
    """Put the processor's files in a folder, as they are, if the model has any."""
    if why_blind(config):
        return
    for name in _PROCESSOR_FILES:
        if file := _file(config, name):
            shutil.copyfile(file, folder / name)


def _read(file: Path | None) -> dict[str, Any]:
    """A JSON object. It is empty for a missing or damaged file, which loading the model reports."""
    with suppress(ValueError, TypeError):
        return dict(json.loads(file.read_bytes())) if file else {}
    return {}


def _file(config: ModelConfig, name: str) -> Path | None:
    """One of the model's files, or None if it has no such file. The Hub is asked only what its cache does not know."""
    source, revision = whole_model(config)
    if Path(source).is_dir():
        return Path(source, name) if Path(source, name).is_file() else None
    with suppress(OSError, errors.EntryNotFoundError, errors.HFValidationError):
        cached = huggingface_hub.try_to_load_from_cache(source, name, revision=revision)
        if cached is None:
            cached = huggingface_hub.hf_hub_download(source, name, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
    return None
