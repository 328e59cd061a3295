"""Load a model of which this process keeps only its own rows of each weight.

transformers builds a model on the meta device, and then reads, renames, fuses and assigns one weight after another.
Here each weight is cut down as it is assigned. What stays in the model is a stand-in: a tensor of the weight's shape
and type that takes no memory. So the model can be given an adapter, but cannot compute until FSDP has taken it over.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import safetensors
import torch
from torch import Tensor, nn

_SHARD = "tercet_shard"  # the attribute of a stand-in that holds its `_Shard`


@dataclass(frozen=True)
class Share:
    """The part of every weight that one of several ranks keeps."""

    rank: int
    count: int
    device: torch.device  # where it is kept

    def rows(self, length: int) -> slice:
        """This rank's rows, as FSDP divides them. The last ranks may get fewer, or none."""
        size = math.ceil(length / self.count)
        return slice(self.rank * size, (self.rank + 1) * size)


@dataclass(frozen=True)
class _Shard:
    """What one rank really has of a weight."""

    rows: slice
    values: Tensor


@contextmanager
def keeping_only(share: Share, device: torch.device) -> Iterator[None]:
    """Have `from_pretrained` keep a share of each weight, and leave a stand-in on `device` in its place."""

    def cut_down(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        is_loaded = getattr(parameter, "_is_hf_initialized", False) and not parameter.is_meta
        has_rows = parameter.is_floating_point() and parameter.ndim > 0
        if not is_loaded or not has_rows or hasattr(parameter, _SHARD):
            return
        whole = parameter.detach()
        rows = share.rows(len(parameter))
        setattr(parameter, _SHARD, _Shard(rows, whole[rows].to(share.device, copy=True)))
        # transformers ties two stored weights only if they are equal, which it can still tell from their sums.
        parameter.data = whole.sum().to(device).expand(whole.shape)

    with nn.modules.module.register_module_parameter_registration_hook(cut_down), one_weight_at_a_time():
        yield


@contextmanager
def one_weight_at_a_time() -> Iterator[None]:
    """Have `from_pretrained` neither read ahead nor map its files, whose pages would stay until it has finished."""

    def open_unmapped(file: str, **options: Any) -> Any:
        return safetensors.safe_open(file, **options | {"backend": "pread"})

    with (
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        mock.patch("transformers.modeling_utils.safe_open", open_unmapped),
    ):
        yield


def fill_in(module: nn.Module) -> None:
    """Give a module's stand-ins memory, with this rank's rows in place. The other rows hold nothing of use."""
    for parameter in module.parameters():
        shard = vars(parameter).pop(_SHARD, None)
        if shard:
            whole = torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)
            whole[shard.rows] = shard.values
            parameter.data = whole


def add_to(parameter: nn.Parameter, change: Tensor) -> None:
    """Add a tensor of a weight's whole shape to the weight, or to the rows that this rank has of it."""
    shard: _Shard | None = getattr(parameter, _SHARD, None)
    if shard:
        shard.values.add_(change[shard.rows].to(shard.values.device))
    else:
        parameter.data.add_(change.to(parameter.device))


def copy_of(parameter: nn.Parameter) -> nn.Parameter:
    """A weight or a stand-in that has the same values, in memory of its own."""
    shard: _Shard | None = getattr(parameter, _SHARD, None)
    if not shard:
        return nn.Parameter(parameter.data.clone(), parameter.requires_grad)
    copy = nn.Parameter(parameter.data, parameter.requires_grad)
    setattr(copy, _SHARD, _Shard(shard.rows, shard.values.clone()))
    return copy
