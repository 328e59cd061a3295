"""FSDP2: each rank keeps a share of the weights, and they are gathered a layer at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tercet.models.loading import Model, layers_of
from tercet_trainer import ranks


class Sharded(nn.Module):
    """Weights are whole only inside a module's forward pass, so whatever uses the model runs inside this one's."""

    def __init__(self, model: Model, value_head: nn.Module | None) -> None:
        super().__init__()
        self.model, self.value_head = model, value_head

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def shard(model: Model, dtype: torch.dtype | None = None, value_head: nn.Module | None = None) -> Sharded:
    """In place. The shards keep their type; `dtype` is what they are gathered and computed in."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh, root = init_device_mesh(model.device.type, (ranks.count(),)), Sharded(model, value_head)
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    if value_head:
        fully_shard(value_head, mesh=mesh)
    for module in (*reversed(layers_of(model)), root):
        fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
    return root
