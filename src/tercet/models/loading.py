"""Load a model on the right device, in the right precision."""

import logging
import os
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
import transformers

from tercet.config import Config
from tercet.errors import TercetError, first_line
from tercet.models import CausalLM, classes, lora, quantization, shards, towers
from tercet.models.source import base_and_adapter, base_revision
from tercet.models.towers import towers_of as towers_of

log = logging.getLogger(__name__)

_ALL_THREADS = torch.get_num_threads()


def choose_device(config: Config) -> torch.device:
    """The device that `model.device` names; for `auto`, the best one present. Raises if there is no such device."""
    name = config.model.device
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        best = next(kind for kind, is_present in present.items() if is_present)
        name = "cpu" if config.deterministic else best
    device = torch.device(name)
    is_past_last_gpu = bool(device.index and device.index >= torch.cuda.device_count())
    if not present[device.type] or is_past_last_gpu:
        raise TercetError(f"model.device is '{name}', but PyTorch finds no such device.")
    return device


def choose_dtype(config: Config) -> torch.dtype:
    """The type that `model.dtype` names; for `auto`, bfloat16 where the device has it."""
    name = config.model.dtype
    if name == "auto":
        name = "bfloat16" if not config.deterministic and has_bfloat16(choose_device(config)) else "float32"
    return torch.bfloat16 if name == "bfloat16" else torch.float32


def has_bfloat16(device: torch.device) -> bool:
    """Whether a device has bfloat16 in hardware. Emulated, it works everywhere, at a fraction of float32's speed."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type == "mps":
        return bool(torch.backends.mps.is_macos_or_newer(14, 0))
    if not hasattr(torch.cpu, "get_capabilities"):  # a recent addition to torch
        return False
    features: Mapping[str, object] = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def share_threads(config: Config, role: Literal["trainer", "explorer"]) -> None:
    """Set the number of torch's threads to this process's share of the cores.

    Busy threads that outnumber the cores slow a step several times over, so services that overlap split them.
    """
    if config.deterministic:
        torch.set_num_threads(1)
    elif "OMP_NUM_THREADS" not in os.environ:
        engines = config.rollout.explorers * config.rollout.engines
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        sharers = engines if role == "explorer" else ranks
        if config.overlaps:  # the other service takes half
            sharers *= 2
        torch.get_num_threads()  # a thread's first call takes over the count of whichever thread set one last
        torch.set_num_threads(max(1, _ALL_THREADS // sharers))


def load_model(
    config: Config,
    source: str | Path,
    dtype: torch.dtype,
    share: shards.Share | None = None,
    *,
    for_adapter: Path | None = None,
) -> CausalLM:
    """Load a model as its own class, or an adapter on its base model, onto the config's device.

    `model.quantize` applies if the source is `model.path`. With a `share`, only that part of each weight is kept.
    `for_adapter` is the folder of an adapter that the caller is going to put on the model.
    """
    base, adapter = base_and_adapter(str(source))
    is_policy = str(source) == config.model.path
    revision = base_revision(config.model, source)
    quantize = is_policy and bool(config.model.quantize)
    text_only = is_text_only(config, source) or classes.is_for_text_only(for_adapter)
    model = _load_weights(config, base, revision, dtype, share, quantize=quantize, text_only=text_only)
    quantizer = getattr(model, "hf_quantizer", None)
    if is_policy and config.trains and quantizer and not quantizer.is_trainable:
        raise TercetError(f"The model {base} is quantized in a way that has no gradient. Name a copy that is not.")
    if adapter:
        # Merging rounds small changes away in bfloat16, so it is only for a run that trains the weights themselves.
        lora.start_from(model, adapter, merged=is_policy and config.trains and not config.model.lora)
    if not classes.predates_towers(config.run_dir):
        towers.freeze(model, freeze_vision=config.model.freeze_vision)
    # Never in training mode: dropout would make the trainer score under another distribution than the sampler's.
    return model.eval()


def is_text_only(config: Config, source: str | Path) -> bool:
    """Whether a model must be built without its tower, because an adapter or the run's checkpoints were made so."""
    _, adapter = base_and_adapter(str(source))
    is_older_policy = str(source) == config.model.path and classes.predates_towers(config.run_dir)
    return is_older_policy or classes.is_for_text_only(adapter)


def _load_weights(
    config: Config,
    source: str,
    revision: str | None,
    dtype: torch.dtype,
    share: shards.Share | None,
    *,
    quantize: bool,
    text_only: bool,
) -> CausalLM:
    if Path(source).is_absolute() and not Path(source).is_dir():  # transformers would take it for a name on the Hub
        raise TercetError(f"The model {source} cannot be loaded: that folder does not exist.")
    transformers.logging.disable_progress_bar()
    # cuDNN's attention builds a plan for each shape, and ours differ in every pass.
    torch.backends.cuda.enable_cudnn_sdp(False)
    device = choose_device(config)
    reading: AbstractContextManager[None] = nullcontext()
    if share:
        reading = shards.keeping_only(share, device)
    elif quantize:
        reading = shards.one_weight_at_a_time()
    if quantize and choose_dtype(config) == torch.bfloat16:
        dtype = torch.bfloat16  # an export in float32 must quantize the same numbers that the run did
    trust = config.model.trust_remote_code
    try:
        settings = transformers.AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=trust)
        quantization.ask_to_dequantize(settings)
        auto = classes.auto_class(settings, trust_remote_code=trust, text_only=text_only)
        options = {}
        if quantize:
            blank = classes.on_meta_device(source, revision, trust_remote_code=trust, text_only=text_only)
            options = quantization.loading_options(blank, device)
        with reading:
            model, report = auto.from_pretrained(
                source,
                config=settings,
                revision=revision,
                dtype=dtype,
                trust_remote_code=trust,
                use_kernels=False,  # or transformers would fetch code from the Hub
                output_loading_info=True,
                **options,
            )
    except (OSError, ValueError, ImportError) as error:
        raise TercetError(f"The model {source} cannot be loaded as a decoder: {first_line(error)}") from None
    _check_complete(model, source, report["missing_keys"])
    if quantize:
        quantization.make_trainable(model, dtype)
        return model
    return model.to(device)


def _check_complete(model: CausalLM, source: str, missing: Collection[str]) -> None:
    """Say so if a checkpoint lacks weights, which transformers then draws at random. Raises if it lacks most."""
    if not missing:
        return
    in_towers = tuple(f"{name}." for name in towers.towers_of(model))
    language = {name for name, _ in model.named_parameters() if not name.startswith(in_towers)}
    lack = f"{source} lacks {len(missing)} of the weights of {type(model).__name__}, such as {min(missing)}"
    if len(language.intersection(missing)) > len(language) / 2:
        raise TercetError(f"The model {lack}.")
    log.warning("The model %s. They begin as random numbers.", lack)


def layers_of(model: CausalLM) -> list[torch.nn.Module]:
    """The language model's layers, as transformers marks them. Empty for a model that marks none."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    return [module for module in towers.outside_towers(model) if isinstance(module, GradientCheckpointingLayer)]


def blocks_of(model: CausalLM) -> list[torch.nn.Module]:
    """The parts that ranks gather one at a time: its layers or, if it marks none, the members of its longest list."""
    lists = [list(module) for module in towers.outside_towers(model) if isinstance(module, torch.nn.ModuleList)]
    return layers_of(model) or max(lists, key=len, default=[])


def layer_configs(model: CausalLM) -> list[Any]:
    """The language model's config as each layer sees it. In some models, sizes differ from layer to layer."""
    config = model.config.get_text_config()
    if config.is_heterogeneous:
        return list(config.per_layer_config)
    layers: int = getattr(config, "num_hidden_layers", 1)
    return [config] * layers


def vocab_size(model: CausalLM) -> int:
    return int(model.get_input_embeddings().weight.shape[0])
