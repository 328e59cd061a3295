"""The trained weights as the files of a Hugging Face folder: the whole model, or under LoRA the adapter."""

import copy
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from tercet.models import CausalLM
from tercet.weights.names import Tensors, as_saved, tensors_by_layer
from tercet.weights.tensor_files import Layout
from tercet_trainer.parallel import ranks
from tercet_trainer.step.optimizer import computing_dtype

MAX_FILE_BYTES = 40 * 10**9  # the Hub takes no file of more than 50 GB


class SavedWeights:
    """Writes a model's current weights as transformers or peft would save them.

    Make it before the model is sharded. It takes no memory for weights: they are read a layer at a time.
    """

    def __init__(self, model: CausalLM, dtype: torch.dtype) -> None:
        """Lay out the files, for weights saved in `dtype`. Under LoRA, `model` is peft's wrapper."""
        self._model = model
        self._blank = _blank_copy(model, dtype)
        self._is_adapter = hasattr(model, "peft_config")
        if self._is_adapter:
            self._layers = [{name: weight for name, weight in self._blank.named_parameters() if weight.requires_grad}]
            self._as_saved = partial(_adapter_as_saved, self._blank)
        else:
            self._layers = tensors_by_layer(self._blank)
            self._as_saved = partial(as_saved, self._blank)
        saved = {name: tensor for layer in self._layers for name, tensor in self._as_saved(layer).items()}
        self._files = _lay_out(saved, "adapter_model" if self._is_adapter else "model")
        self._file_of = {name: file for file, layout in self._files.items() for name in layout.places}
        self.size = sum(layout.size for layout in self._files.values())

    def create(self, folder: Path, *, reserve: bool = False) -> None:
        """Write all of a folder but the weights' values. With `reserve`, the room for them is taken at once."""
        if self._is_adapter:
            settings = copy.copy(self._blank.active_peft_config)
            settings.inference_mode = True
            settings.save_pretrained(folder)
        else:
            self._blank.save_pretrained(folder, state_dict={})
        for file, layout in self._files.items():
            layout.create(folder / file, reserve=reserve)
        if len(self._files) > 1:
            index = {"metadata": {"total_size": self.size}, "weight_map": self._file_of}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))

    def write(self, folder: Path) -> None:
        """Write the whole folder. The other ranks call `contribute` meanwhile."""
        self.create(folder)
        for name, tensor in self._gathered():
            file = self._file_of[name]
            self._files[file].write(folder / file, name, tensor)

    def copy_to(self, mapped: Tensors) -> None:
        """Copy the weights into the mapped files of a folder that `create` made. The other ranks call `contribute`."""
        gpu = None  # not the model's device: offloaded shards are on the host, and are gathered on a GPU
        for name, tensor in self._gathered():
            mapped[name].copy_(tensor, non_blocking=tensor.is_cuda)
            if tensor.is_cuda:
                gpu = tensor.device
        if gpu:
            torch.cuda.current_stream(gpu).synchronize()

    def contribute(self) -> None:
        """Send this rank's shards to the first rank, which is writing them."""
        for _ in self._gathered():
            pass

    def _gathered(self) -> Iterator[tuple[str, Tensor]]:
        """On rank 0, yield each saved tensor with its name. With several ranks, only one layer is whole at a time."""
        live = dict(self._model.named_parameters(remove_duplicate=False))
        live |= dict(self._model.named_buffers(remove_duplicate=False))
        for layer in self._layers:
            whole = {name: _whole(live[name].detach(), blank.dtype) for name, blank in layer.items()}
            if ranks.rank() == 0:
                yield from self._as_saved(whole).items()


def _whole(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Gather a sharded tensor from all ranks, in `dtype`. One that is not sharded is returned as it is."""
    if not hasattr(tensor, "full_tensor"):
        return tensor
    shard = tensor.to(tensor.device_mesh.device_type, dtype)  # type: ignore[attr-defined]
    whole: Tensor = shard.full_tensor()  # type: ignore[attr-defined]
    return whole


def _adapter_as_saved(wrapper: CausalLM, tensors: Tensors) -> Tensors:
    """An adapter's tensors under the names that peft saves them with."""
    import peft

    # Left to decide about the embeddings, peft would ask the Hub for the base model's config.
    return dict(peft.get_peft_model_state_dict(wrapper, tensors, save_embedding_layers=False))


def _lay_out(tensors: Tensors, stem: str) -> dict[str, Layout]:
    """The layout of each file, by the name that transformers looks for."""
    parts: list[Tensors] = [{}]
    room = MAX_FILE_BYTES
    for name, tensor in tensors.items():
        if parts[-1] and tensor.nbytes > room:
            parts.append({})
            room = MAX_FILE_BYTES
        parts[-1][name] = tensor
        room -= tensor.nbytes
    if len(parts) == 1:
        return {f"{stem}.safetensors": Layout.for_tensors(tensors)}
    return {
        f"{stem}-{number:05d}-of-{len(parts):05d}.safetensors": Layout.for_tensors(part)
        for number, part in enumerate(parts, start=1)
    }


def _blank_copy(model: CausalLM, dtype: torch.dtype) -> CausalLM:
    """A copy whose parameters have shapes and types, but no memory."""
    blanks = {}
    for name, parameter in model.named_parameters():
        blank = torch.empty(parameter.shape, dtype=computing_dtype(model, name, dtype), device="meta")
        blanks[id(parameter)] = torch.nn.Parameter(blank, requires_grad=parameter.requires_grad)
    return copy.deepcopy(model, memo=blanks)  # it takes the blanks for copies that it has already made
