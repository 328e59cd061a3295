"""Four bits a weight for a frozen model, through bitsandbytes, and the way back from checkpoints stored quantized."""

import importlib
import importlib.util
import logging
import sys
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from tercet.models import CausalLM, source
from tercet.models.towers import outside_towers, towers_of

BYTES_A_WEIGHT = 0.5 + 4 / 64  # four bits, and a float32 scale for each block of 64


def import_bitsandbytes() -> None:
    """Import bitsandbytes if it is installed. On some CPUs, a plain import would fetch code from the Hub."""
    if "bitsandbytes" in sys.modules or not importlib.util.find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would ask for `kernels`
    # bitsandbytes fetches through the `kernels` package, so that is hidden while it is imported.
    kernels = importlib.import_module("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        sys.modules["kernels"] = kernels


def loading_options(blank: CausalLM, device: torch.device) -> dict[str, Any]:
    """What `from_pretrained` needs to quantize each layer as it arrives on the device.

    `blank` is the model without weights. Its towers are left out, so that a merged export has them as they were.
    """
    import_bitsandbytes()
    skipped = None  # transformers then skips the output layer
    if towers := towers_of(blank):
        head = blank.get_output_embeddings()
        skipped = [*towers, *(name for name, module in blank.named_modules() if module is head)]
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=skipped
    )
    return {"quantization_config": settings, "device_map": {"": device}}


def ask_to_dequantize(settings: Any) -> None:
    """Change a checkpoint's config so that MXFP4 or FP8 weights load as plain ones. Their kernels have no gradient."""
    if source.quantization_method(settings.to_dict()) in source.DEQUANTIZED:
        of_text = vars(settings.get_text_config()).pop("quantization_config", None)  # or it would be saved again
        stored = getattr(settings, "quantization_config", None) or of_text
        settings.quantization_config = {**stored, "dequantize": True}


def make_trainable(model: CausalLM, dtype: torch.dtype) -> None:
    """Have the quantized layers compute in `dtype`, and in the same way with and without a gradient."""
    for layer in _quantized_layers(model).values():
        layer.compute_dtype = dtype
        # With this, a pass without gradients would rearrange the weight for a kernel that has no backward pass.
        layer.support_avx512bf16_for_cpu = False


def is_quantized(weight: torch.Tensor) -> bool:
    return getattr(weight, "quant_state", None) is not None


def weight_count(weight: Any) -> int:
    """How many numbers a weight stands for, whether or not they are packed."""
    return int(weight.quant_state.shape.numel() if is_quantized(weight) else weight.numel())


def quantizable_count(model: CausalLM) -> int:
    """How many of a model's weights would be quantized: those of its language model's linear layers, but the last."""
    head = model.get_output_embeddings()
    layers = [layer for layer in outside_towers(model) if isinstance(layer, nn.Linear | Conv1D)]
    return sum(layer.weight.numel() for layer in layers if layer is not head)


def dequantize(model: CausalLM) -> None:
    """Turn a quantized model into a plain one in float32, with the weights that it computed with."""
    layers = _quantized_layers(model)
    if not layers:
        return
    from bitsandbytes.functional import dequantize_4bit

    for name, layer in layers.items():
        weight = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        with torch.device("meta"):
            if issubclass(layer.source_cls, Conv1D):  # GPT-2's kind of linear layer, which is stored transposed
                plain: Any = Conv1D(layer.out_features, layer.in_features)
                weight = weight.T.contiguous()
            else:
                plain = nn.Linear(layer.in_features, layer.out_features)
        plain.weight, plain.bias = nn.Parameter(weight, requires_grad=False), layer.bias
        model.set_submodule(name, plain)
    model.hf_quantizer.remove_quantization_config(model)
    model.is_loaded_in_4bit = False
    model.float()


def _quantized_layers(model: CausalLM) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if type(layer).__module__.startswith("bitsandbytes.")}
