"""What a model's language layers take for one image.

Tercet has no code for any tower. It runs the model on an image alone, and stops it where the language layers begin.
What they were about to be given says all that is needed: the image's embeddings, its positions, and who sees whom.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tercet.images.pictures import ImageError
from tercet.images.processor import Processor
from tercet.models import CausalLM
from tercet.models.attention import attention_of, set_attention
from tercet.models.transfers import upload
from tercet.models.trees import Ints

AXES = 3  # time, height and width, in models that give an image's tokens positions on a grid
# All that a model may hand to its language layers for an image. With more, packing it would be wrong.
_UNDERSTOOD = {"inputs_embeds", "position_ids", "attention_mask", "per_layer_inputs", "visual_pos_masks"}


@dataclass(frozen=True)
class Features:
    """What the language layers take for one image."""

    embeddings: Tensor  # [1 + layers, placeholders, hidden]: their inputs, and what some models add to early layers
    offsets: Ints | None  # [axes, tokens]: positions from its first placeholder to the token after its last, on a grid
    whole_in: tuple[bool, ...]  # where it is seen in both directions: True for windowed layers, False for the others

    @property
    def shift(self) -> int:
        """How far it moves the positions of the text after it. A grid takes fewer positions than it has tokens."""
        if self.offsets is None:
            return 0
        tokens: int = self.offsets.shape[1] - 1
        return int(self.offsets[0, -1]) - tokens


def features_of(model: CausalLM, processor: Processor, data: bytes) -> Features:
    """Run the processor and the model's tower on an image's file. Raises ImageError if the result cannot be packed."""
    inputs = processor.inputs(data)
    placeholders = np.flatnonzero(inputs["input_ids"][0].numpy() == processor.image_token)
    given = _given_to_language_layers(model, _with_a_token_after(inputs))
    deep = given.pop("deepstack_visual_embeds", None) or []
    for name, value in given.items():
        if isinstance(value, Tensor) and name not in _UNDERSTOOD and name not in inputs:
            raise ImageError(f"there is an image, which this model passes on as `{name}`. Tercet cannot pack that")
    embedded = given["inputs_embeds"][0]  # [tokens, hidden]
    embeddings = [embedded[upload(placeholders, embedded.device)], *(layer.to(embedded.dtype) for layer in deep)]
    offsets = _offsets(given.get("position_ids"), placeholders)
    return Features(torch.stack(embeddings), offsets, _whole_in(given.get("attention_mask"), placeholders))


class _LayersReachedError(Exception):
    """Stops a model at its language layers."""


def _given_to_language_layers(model: CausalLM, inputs: dict[str, Any]) -> dict[str, Any]:
    """Run a model until it calls its language layers. Returns the arguments of that call."""
    given: dict[str, Any] = {}

    def stop(_module: Any, _arguments: Any, options: dict[str, Any]) -> None:
        given.update(options)
        raise _LayersReachedError

    weight = model.get_input_embeddings().weight
    on_device = {name: _like(weight, value) for name, value in inputs.items()}
    usual_attention = attention_of(model)
    set_attention(model, "eager")  # for which a model spells out its masks
    try:
        with model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True):
            model.base_model(**on_device, use_cache=False)
    except _LayersReachedError:
        pass
    finally:
        set_attention(model, usual_attention)
    if given.get("inputs_embeds") is None:
        raise ImageError("there is an image, and this model does not put images among its tokens")
    return given


def _like(weight: Tensor, value: Any) -> Any:
    """A processor's output on a weight's device and, unless it is whole numbers, in its type."""
    if not isinstance(value, Tensor):
        return value
    return value.to(weight.device, weight.dtype if value.is_floating_point() else None)


def _with_a_token_after(inputs: dict[str, Any]) -> dict[str, Any]:
    """A processor's output with one more token of text, whose position shows where text goes on."""
    longer = dict(inputs)
    longer.pop("attention_mask", None)
    for name in ("input_ids", "token_type_ids", "mm_token_type_ids"):
        if name in inputs:
            longer[name] = torch.nn.functional.pad(inputs[name], (0, 1))
    return longer


def _offsets(position_ids: Tensor | None, placeholders: Ints) -> Ints | None:
    """`Features.offsets`, from the positions that a model gives an image. None if they are a plain count."""
    if position_ids is None or position_ids.ndim < 3:
        return None
    own = position_ids[-AXES:, 0, placeholders[0] : placeholders[-1] + 2].cpu().numpy()
    if len(own) != AXES or len(set(own[:, -1])) != 1:
        raise ImageError("there is an image, and Tercet does not know this model's way of giving it positions")
    offsets: Ints = own - placeholders[0]
    return offsets


def _whole_in(masks: Any, placeholders: Ints) -> tuple[bool, ...]:
    """`Features.whole_in`, from the masks that a model makes for an image: one, or one for each kind of layer."""
    kinds = []
    by_kind = masks if isinstance(masks, dict) else {"full_attention": masks, "sliding_attention": masks}
    for kind, mask in by_kind.items():
        if mask is None or mask.ndim != 4:
            continue
        sees_ahead = (mask[0, 0] == 0).triu(1).any(dim=1).cpu().numpy()  # for each token
        if np.delete(sees_ahead, placeholders).any() or sees_ahead[placeholders[-1]]:
            raise ImageError("there is an image, and this model reads its whole prompt in both directions")
        if sees_ahead.any():
            kinds.append(kind == "sliding_attention")
    return tuple(kinds)
