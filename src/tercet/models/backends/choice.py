"""Choose how a model attends over prefix trees."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tercet.models import CausalLM
from tercet.models.attention import Attend, AttentionLayer, distinct_layers
from tercet.models.backends.flash import FlashAttention
from tercet.models.backends.portable import PortableAttention
from tercet.models.speedups import kernel_tolerance, passes_check, relative_error
from tercet.models.trees import Segment, lay_out

TreeBackend = Callable[[Sequence[Segment], torch.device], Attend]

_FLASH_CAPABILITY = (8, 0)  # Ampere
TRIAL_WINDOW = 40  # stands in for a real window, which a few tokens would not reach


def choose_backend(model: CausalLM, dtype: torch.dtype, device: torch.device | None = None) -> TreeBackend:
    """FlashAttention if the device has it and it passes its check for this model, else the portable calls.

    `device` is where the model computes, if it is kept elsewhere.
    """
    device = device or model.device
    if not has_flash(device, dtype):
        return PortableAttention

    def error_of() -> float:
        found: list[Tensor] = []
        expected: list[Tensor] = []
        for layer in distinct_layers(model):
            found += _trial(FlashAttention, layer, device, dtype)
            expected += _trial(PortableAttention, layer, device, torch.float32)
        return relative_error(found, expected)

    if passes_check("FlashAttention", error_of, kernel_tolerance(dtype)):
        return FlashAttention
    return PortableAttention


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch's FlashAttention runs on this device, in this type."""
    if device.type != "cuda" or dtype == torch.float32:
        return False
    return torch.cuda.get_device_capability(device) >= _FLASH_CAPABILITY


@torch.enable_grad()
def _trial(backend: TreeBackend, layer: AttentionLayer, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """The output and the three gradients for a fixed tree of three levels."""
    tree = lay_out([np.repeat([0, branch, leaf], [70, 30, 50]) for branch in (1, 2) for leaf in (3, 4)])
    if layer.window:
        layer = dataclasses.replace(layer, window=TRIAL_WINDOW)
    generator = torch.Generator().manual_seed(0)

    def random(heads: int, dim: int) -> Tensor:
        numbers = torch.randn(len(tree.tokens), heads, dim, generator=generator, dtype=torch.float32)
        return numbers.bfloat16().to(device, dtype).requires_grad_()

    query = random(layer.heads, layer.key_dim)
    key = random(layer.kv_heads, layer.key_dim)
    value = random(layer.kv_heads, layer.value_dim)
    output = backend(tree.segments, device)(layer, query, key, value)
    output_gradient = random(layer.heads, layer.value_dim)
    return [output, *torch.autograd.grad(output, (query, key, value), output_gradient)]
