"""Check that `model.path` names a model, without importing torch or loading weights."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from tercet.config.schema import ModelConfig
from tercet.errors import TercetError, did_you_mean, first_line, similar_file


def check_model(config: ModelConfig, key: str = "model.path") -> None:
    description = _description(config, key)
    if description.get("is_encoder_decoder"):
        raise TercetError(f"{key}: {config.path} is an encoder-decoder model; Tercet trains decoders.")
    if "auto_map" in description and not config.trust_remote_code and not _built_in(description.get("model_type")):
        raise TercetError(
            f"{key}: {config.path} comes with Python code of its own. "
            "If you trust it, set `model.trust_remote_code: true`."
        )


@dataclass(frozen=True)
class Limits:
    vocab_size: int | None = None
    context: int | None = None


def model_limits(config: ModelConfig) -> Limits:
    description = _description(config)
    text = description.get("text_config") or description
    return Limits(text.get("vocab_size"), text.get("max_position_embeddings") or text.get("n_positions"))


def _description(config: ModelConfig, key: str = "model.path") -> dict[str, Any]:
    file = _config_file(config.path, key)
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise TercetError(f"{key}: {file} is not a JSON object: {error}.") from None


def _built_in(model_type: str | None) -> bool:
    from transformers import CONFIG_MAPPING  # slow, and rarely needed

    return model_type in CONFIG_MAPPING


def _config_file(name: str, key: str) -> Path:
    folder = Path(name)
    if folder.is_absolute():
        if not folder.is_dir():
            raise TercetError(f"{key}: the folder {folder} does not exist.{similar_file(folder)}")
        if not (folder / "config.json").is_file():
            raise TercetError(f"{key}: {folder} has no config.json, so it is not a Hugging Face model folder.")
        return folder / "config.json"
    try:
        cached = huggingface_hub.try_to_load_from_cache(name, "config.json")
        return Path(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(name, "config.json"))
    except (OSError, errors.HFValidationError, errors.EntryNotFoundError) as error:
        raise TercetError(
            f"{key}: '{name}' is not a folder, and the Hugging Face Hub did not supply it."
            f"{did_you_mean(name, _known_models())} A gated or private model needs HF_TOKEN. ({first_line(error)})"
        ) from None


def _known_models() -> list[str]:
    cached = Path(huggingface_hub.constants.HF_HUB_CACHE).glob("models--*/snapshots")
    names = [path.parent.name.removeprefix("models--").replace("--", "/") for path in cached]
    return names + [path.parent.name for path in Path.cwd().glob("*/config.json")]
