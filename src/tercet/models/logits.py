"""A model's own forward pass, which makes the logits of some positions only."""

import inspect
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
    is_narrowed = False

    def narrow(head: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        nonlocal is_narrowed
        is_narrowed = True
        hidden, *others = arguments  # [rows, tokens, hidden]
        return hidden[:, wanted], *others

    with model.get_output_embeddings().register_forward_pre_hook(narrow):
        output = model(**inputs)
    if is_narrowed:
        return output.logits, output
    # The model has used its output layer's weight without calling the layer.
    return output.logits[:, wanted], output
