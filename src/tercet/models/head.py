"""From a model's last hidden states to its logits, which some models scale, cap or pass through more layers."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from tercet.models import CausalLM

_LARGE = 100  # times the usual hidden state, so that no rounding hides a cap


def logits_of(model: CausalLM, hidden: Tensor) -> Tensor:
    """The logits, [tokens, vocabulary], of hidden states, [tokens, hidden]."""
    output_type = getattr(model, "tercet_output_type", None)
    if output_type:
        return _by_own_code(model, hidden, output_type)
    logits: Tensor = model.get_output_embeddings()(hidden)
    return logits


def study(model: CausalLM, output: Any) -> None:
    """Find out, from an output of the model's layers, whether there is more to its logits than the output layer."""
    hidden = _LARGE * output.last_hidden_state[0]
    try:
        own = _by_own_code(model, hidden, type(output))
    except (AttributeError, TypeError, IndexError, ValueError):
        return  # it reaches into its layers, and the trial shows whether the output layer is enough
    head = model.get_output_embeddings()
    fits_head = head.weight.shape[1] == hidden.shape[1]
    if not fits_head or not torch.equal(own.float(), head(hidden).float()):
        model.tercet_output_type = type(output)


class _Computed(nn.Module):
    """Stands in for a model's layers, whose output is already known."""

    def __init__(self, output: Any) -> None:
        super().__init__()
        self.output = output

    def forward(self, *_: Any, **__: Any) -> Any:
        return self.output


def _by_own_code(model: CausalLM, hidden: Tensor, output_type: type) -> Tensor:
    """Run the model's own `forward` with its layers left out. So whatever it does to its logits is done exactly."""
    shell = copy.copy(model)  # it shares all the weights
    shell._modules = model._modules | {model.base_model_prefix: _Computed(output_type(last_hidden_state=hidden[None]))}
    logits: Tensor = type(model).forward(shell, inputs_embeds=hidden[None]).logits[0]
    return logits
