"""A model's own forward pass, which makes the logits of some positions only."""

import inspect
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from tercet.models import CausalLM


def forward_at(model: CausalLM, positions: Tensor | None, **inputs: Any) -> tuple[Tensor, Any]:
    """Run the model. Returns the logits, [rows, positions, vocabulary], and its whole output.

    `positions` index the tokens that are given. None stands for the last alone.
    """
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        output = model(**inputs, logits_to_keep=1 if positions is None else positions)
        return output.logits, output

    wanted = slice(-1, None) if positions is None else positions
    output_layer = model.get_output_embeddings()
    is_narrowed = False

    def narrow(head: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        nonlocal is_narrowed
        is_narrowed = True
        hidden, *others = arguments  # [rows, ..., tokens, hidden]
        return hidden[..., wanted, :], *others

    with output_layer.register_forward_pre_hook(narrow) if output_layer else nullcontext():
        output = model(**inputs)
    if is_narrowed:
        return output.logits, output
    # The model names no output layer, or has used its weight without calling it.
    return output.logits[:, wanted], output
