"""One token of the gated delta rule with torch's ordinary calls. It copies each row's state out and back."""

import torch
from torch import Tensor

from tercet.models.backends.delta_rule import normalised
from tercet.models.recurrent import DeltaInputs


def step(inputs: DeltaInputs, states: Tensor, numbers: Tensor) -> Tensor:
    """Write each row's token into its state, and read that."""
    query, key, value, log_decay, rate = normalised(inputs).tensors()
    own = states[numbers].mul_(log_decay.exp()[:, :, None, None])  # [rows, heads, key dim, value dim]
    recalled = (key[:, :, None] @ own)[:, :, 0]
    written = (value - recalled) * rate[:, :, None]
    own = torch.addcmul(own, key[:, :, :, None], written[:, :, None])
    states.index_put_((numbers,), own)
    return (query[:, :, None] @ own)[:, :, 0].to(inputs.value.dtype)
