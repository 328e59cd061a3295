"""Between a model's own tensors and those in its files.

transformers renames, fuses and transposes some weights as it loads them: a Qwen3-MoE file has three matrices for each
expert, where the model has two for a whole layer. Files keep the checkpoint's form, which every other program expects.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tercet.models import CausalLM

Tensors = dict[str, Tensor]

_LAYER = re.compile(r".*?\.\d+\.")  # a name up to its first number, such as "model.layers.3."


def tensors_by_layer(model: CausalLM) -> list[Tensors]:
    """The tensors that a model saves, under their own names. One group has all that are outside its layers."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    layers: defaultdict[str, Tensors] = defaultdict(dict)
    ignored = model._keys_to_ignore_on_save or ()
    for name, tensor in remove_tied_weights_from_state_dict(model.state_dict(), model).items():
        if name not in ignored:
            found = _LAYER.match(name)
            layers[found[0] if found else ""][name] = tensor
    return list(layers.values())


def as_saved(model: CausalLM, tensors: Tensors) -> Tensors:
    """One layer's tensors as its files have them. Wherever they can be, the results are views and not copies."""
    from transformers.core_model_loading import revert_weight_conversion

    if getattr(model, "_weight_conversions", None) == []:
        return tensors
    with _KeepingViews():
        saved: Tensors = revert_weight_conversion(model, tensors)
    return saved


class Receiver:
    """Copies saved tensors into a model's own, which stay at their addresses."""

    def __init__(self, model: CausalLM) -> None:
        self._model = model
        self._views: Tensors = {}  # into the model's own tensors, by their saved names
        self._scrambled: list[Tensors] = []  # layers with a saved tensor that is no view of theirs
        self._shapes: dict[str, torch.Size] = {}
        self._is_complete = True  # whether the saved form has as many numbers as the model
        for layer in tensors_by_layer(model):
            saved = as_saved(model, layer)
            self._shapes |= {name: tensor.shape for name, tensor in saved.items()}
            self._is_complete &= _count(saved) == _count(layer)
            if _addresses(saved) <= _addresses(layer):
                self._views |= saved
            else:
                self._scrambled.append(layer)

    def fits(self, saved: Mapping[str, Tensor]) -> bool:
        """Whether these tensors give every number of the model, and no others."""
        return self._is_complete and self._shapes == {name: tensor.shape for name, tensor in saved.items()}

    def fill(self, saved: Mapping[str, Tensor]) -> None:
        """Copy saved tensors into the model, and wait until the device has read them all."""
        for name, view in self._views.items():
            view.copy_(saved[name], non_blocking=view.is_cuda)
        for layer in self._scrambled:
            self._unscramble(layer, saved)
        if self._model.device.type == "cuda":
            torch.cuda.current_stream(self._model.device).synchronize()

    def _unscramble(self, layer: Tensors, saved: Mapping[str, Tensor]) -> None:
        """Fill a layer whose saved tensors are not views of its own.

        It numbers the layer's elements and converts the numbers as if to save them, which shows where each saved
        element belongs.
        """
        device = self._model.device
        sizes = [tensor.numel() for tensor in layer.values()]
        numbers = torch.arange(sum(sizes), device=device).split(sizes)
        numbered = {name: part.view(layer[name].shape) for name, part in zip(layer, numbers, strict=True)}
        elements = torch.empty(sum(sizes), device=device, dtype=torch.float32)
        for name, places in as_saved(self._model, numbered).items():
            elements[places] = saved[name].to(device, torch.float32)
        for tensor, part in zip(layer.values(), elements.split(sizes), strict=True):
            tensor.copy_(part.view(tensor.shape))


class _KeepingViews(TorchFunctionMode):
    """Makes `contiguous` do nothing. transformers calls it on each slice, which would turn a view into a copy."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.contiguous:
            return args[0]
        return function(*args, **(kwargs or {}))


def _addresses(tensors: Tensors) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors.values()}


def _count(tensors: Tensors) -> int:
    return sum(tensor.numel() for tensor in tensors.values())
