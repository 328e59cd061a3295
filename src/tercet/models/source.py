"""Check that `model.path` names a model, without importing torch or loading weights."""

import importlib.util
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from safetensors import SafetensorError, safe_open

from tercet.config import Config
from tercet.config.model import ModelConfig
from tercet.errors import TercetError, did_you_mean, first_line, similar_file

_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# With any of these, an adapter is more than a product of two matrices that is added to a weight.
_ADAPTER_EXTRAS = ("use_dora", "lora_bias", "modules_to_save", "layer_replication", "alora_invocation_tokens")

_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")  # in order of preference
DEQUANTIZED = ("mxfp4", "fp8", "mxfp8")  # the methods that a checkpoint is turned back from as it loads


def is_adapter(folder: Path) -> bool:
    return (folder / _ADAPTER_CONFIG).is_file()


def base_and_adapter(path: str, key: str = "model.path") -> tuple[str, Path | None]:
    """The whole model that a path stands for, and the adapter to put on it if the path is an adapter's folder."""
    folder = Path(path)
    if not is_adapter(folder):
        return path, None
    base = _read_object(folder / _ADAPTER_CONFIG, key).get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise TercetError(f"{key}: {folder / _ADAPTER_CONFIG} names no model in `base_model_name_or_path`.")
    if Path(base).is_dir():
        base = str(Path(base).absolute())
    return base, folder


def base_revision(config: ModelConfig, path: str | Path) -> str | None:
    """The revision of the whole model that a path stands for. An adapter's folder names that of its base model."""
    if not is_adapter(Path(path)):
        return config.revision_of(path)
    revision = _read_object(Path(path) / _ADAPTER_CONFIG, "model.path").get("revision")
    return str(revision) if revision else None


def pinned_folder(config: ModelConfig) -> str:
    """`model.path`, for a program that takes no revision. With one, that is its folder in the Hub's cache.

    It downloads the weights if they are not there yet.
    """
    if not config.revision or Path(config.path).is_absolute():
        return config.path
    try:
        for weights in _WEIGHT_FILES:
            patterns = [weights, "*.json", "*.py"]
            folder = huggingface_hub.snapshot_download(
                config.path, revision=config.revision, allow_patterns=patterns, ignore_patterns="*/*"
            )
            if any(Path(folder).glob(weights)):
                return folder
    except (OSError, errors.EntryNotFoundError) as error:
        cause = first_line(error)
        raise TercetError(f"model.revision: '{config.revision}' of {config.path} cannot be fetched: {cause}") from None
    raise TercetError(f"model.revision: '{config.revision}' of {config.path} has no weights.")


def local_folder(config: ModelConfig) -> Path:
    """The folder of the whole model that `model.path` stands for. For one on the Hub, that is in the cache."""
    base, _ = base_and_adapter(config.path)
    return _config_file(base, base_revision(config, config.path), "model.path").parent


def quantization_method(description: dict[str, Any]) -> str | None:
    """How a checkpoint is quantized, by its config.json. None if it is not."""
    text = description.get("text_config") or {}
    settings = description.get("quantization_config") or text.get("quantization_config")
    return str(settings.get("quant_method", "bitsandbytes")) if settings else None


def adapter_weight_names(folder: Path, key: str = "model.path") -> list[str]:
    try:
        with safe_open(folder / _ADAPTER_WEIGHTS, "numpy") as file:
            return list(file.keys())
    except (OSError, SafetensorError) as error:
        raise TercetError(f"{key}: {folder / _ADAPTER_WEIGHTS} cannot be read: {first_line(error)}") from None


def check_start(config: Config) -> None:
    """Check that `model.path` is a model that the run can load as the config asks."""
    model = config.model
    if model.revision and Path(model.path).is_absolute():
        raise TercetError(
            f"model.revision picks a version of a model on the Hub, but {model.path} is a folder. Leave it out."
        )
    if model.revision and config.algorithm.teacher == model.path:
        raise TercetError(
            "algorithm.teacher has the name in `model.path`, so `model.revision` would apply to both. Download the "
            f"teacher with `hf download {model.path} --local-dir teacher`, and name that folder."
        )
    check_model(model)
    if config.rollout.engine == "vllm" and is_adapter(Path(model.path)):
        raise TercetError(
            f"model.path: {model.path} is an adapter, and a vLLM engine starts from a whole model. "
            "Make one with `tercet export RUN_DIR OUT --merge`, or set `rollout.engine: torch`."
        )
    if model.quantize and not importlib.util.find_spec("bitsandbytes"):
        raise TercetError("model.quantize: bitsandbytes is not installed. Install Tercet's `qlora` extra.")
    if method := quantization_method(_description(model)):
        _check_quantized(config, method)


def _check_quantized(config: Config, method: str) -> None:
    """Refuse what a run cannot do with a checkpoint that is stored quantized."""
    model = config.model
    if model.quantize:
        raise TercetError(f"model.quantize: {model.path} is quantized already. Name a copy that is not.")
    if config.trains and not model.lora and method not in DEQUANTIZED:
        raise TercetError(
            f"model.path: {model.path} is quantized with {method}, so its weights cannot be trained. "
            "Name a copy that is not quantized."
        )


def check_model(config: ModelConfig, key: str = "model.path") -> None:
    """Check that a path names a decoder, or a plain LoRA adapter of one. `key` is its place in the config."""
    if key != "model.path":  # a teacher is checked with the model's settings, but has no revision
        config = config.model_copy(update={"revision": None})
    description = _description(config, key)
    if is_adapter(Path(config.path)):
        _check_adapter(Path(config.path), key)
    if description.get("is_encoder_decoder"):
        raise TercetError(f"{key}: {config.path} is an encoder-decoder model; Tercet trains decoders.")
    if "auto_map" in description and not config.trust_remote_code and not _built_in(description.get("model_type")):
        raise TercetError(
            f"{key}: {config.path} comes with Python code of its own. "
            "If you trust it, set `model.trust_remote_code: true`."
        )


@dataclass(frozen=True)
class Limits:
    """What a model can take, where its config.json says so."""

    vocab_size: int | None = None
    context: int | None = None


def model_limits(config: ModelConfig) -> Limits:
    description = _description(config)
    text = description.get("text_config") or description
    return Limits(text.get("vocab_size"), text.get("max_position_embeddings") or text.get("n_positions"))


def _check_adapter(folder: Path, key: str) -> None:
    """Refuse an adapter that is anything more than plain LoRA."""
    settings = _read_object(folder / _ADAPTER_CONFIG, key)
    extras = [name for name in _ADAPTER_EXTRAS if settings.get(name)]
    if settings.get("peft_type") != "LORA":
        extras.append(f"peft_type: {settings.get('peft_type')}")
    if settings.get("init_lora_weights", True) not in (True, False, "gaussian"):  # the others may change the base
        extras.append(f"init_lora_weights: {settings['init_lora_weights']}")
    extras += [name for name in adapter_weight_names(folder, key) if ".lora_" not in name]
    if extras:
        raise TercetError(
            f"{key}: {folder} is not a plain LoRA adapter: it has `{extras[0]}`. "
            "Merge it into its model with peft, and name the result."
        )


def _description(config: ModelConfig, key: str = "model.path") -> dict[str, Any]:
    """The model's config.json, which for an adapter is its base model's."""
    base, adapter = base_and_adapter(config.path, key)
    if adapter:
        key = f"{key}: the base model that {adapter / _ADAPTER_CONFIG} names"
    return _read_object(_config_file(base, base_revision(config, config.path), key), key)


def _read_object(file: Path, key: str) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise TercetError(f"{key}: {file} is not a JSON object: {error}.") from None


def _built_in(model_type: str | None) -> bool:
    """Whether transformers has its own code for a type of model."""
    from transformers import CONFIG_MAPPING  # slow, and rarely needed

    return model_type in CONFIG_MAPPING


def _config_file(name: str, revision: str | None, key: str) -> Path:
    """The config.json of a folder or of a model on the Hub, which is downloaded if it is not cached."""
    folder = Path(name)
    if folder.is_absolute():
        if not folder.is_dir():
            raise TercetError(f"{key}: the folder {folder} does not exist.{similar_file(folder)}")
        if not (folder / "config.json").is_file():
            raise TercetError(f"{key}: {folder} has no config.json, so it is not a Hugging Face model folder.")
        return folder / "config.json"
    try:
        cached = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        return Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision))
    except (OSError, errors.HFValidationError, errors.EntryNotFoundError) as error:
        if revision and not isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            raise TercetError(
                f"{key}: the Hugging Face Hub did not supply the revision '{revision}' of '{name}', and it is not in "
                f"the cache. `model.revision` takes a branch, a tag or a commit's hash. ({first_line(error)})"
            ) from None
        raise TercetError(
            f"{key}: '{name}' is not a folder, and the Hugging Face Hub did not supply it."
            f"{did_you_mean(name, _known_models())} A gated or private model needs HF_TOKEN. ({first_line(error)})"
        ) from None


def _known_models() -> list[str]:
    """Names to suggest: the models in the Hub's cache and in the working folder."""
    cached = Path(huggingface_hub.constants.HF_HUB_CACHE).glob("models--*/snapshots")
    names = [path.parent.name.removeprefix("models--").replace("--", "/") for path in cached]
    return names + [path.parent.name for path in Path.cwd().glob("*/config.json")]
