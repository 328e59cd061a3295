"""Weights laid out once for oneDNN.

A CPU matrix product starts by rearranging its weight, which with a few dozen rows takes as long as the arithmetic.
"""

import torch
from torch import Tensor, nn

from tercet.models import CausalLM
from tercet.models.loading import has_bfloat16

_TYPICAL_ROWS = 32


class PackedLinear(nn.Module):
    """A linear layer for inference, with a copy of its weight in oneDNN's layout."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        # The plain weight stays: model code may read it, and the next version is copied into it.
        self.weight, self.bias = linear.weight, linear.bias
        self._packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight, _TYPICAL_ROWS)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self._packed, self.bias, "none", [], "")
        return outputs


def prepack(model: CausalLM) -> None:
    """Replace a model's linear layers with packed ones, on CPUs where that helps. It can then not be trained.

    Call it again after the weights change.
    """
    on_x86 = model.device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (on_x86 and torch.backends.mkldnn.is_available()):
        return
    dtypes = (torch.float32, torch.bfloat16) if has_bfloat16(model.device) else (torch.float32,)
    for path, parent in list(model.named_modules()):
        if "lora_" in path:  # an adapter's weights are replaced with each version
            continue
        for name, child in parent.named_children():
            if type(child) in (nn.Linear, PackedLinear) and child.weight.dtype in dtypes:
                parent.add_module(name, PackedLinear(child))
