"""FSDP2: each rank keeps a share of the weights, and they are gathered a layer at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tercet.models import CausalLM, shards
from tercet.models.loading import blocks_of
from tercet.models.quantization import is_quantized
from tercet_trainer.parallel import ranks


class Sharded(nn.Module):
    """The root of a sharded model, whose forward pass runs any work that it is given.

    Weights are whole only inside a module's forward pass, so whatever uses the model must run inside this one's.
    """

    def __init__(self, model: CausalLM, value_head: nn.Module | None) -> None:
        super().__init__()
        self.model = model
        self.value_head = value_head

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def own_share(device: torch.device) -> shards.Share | None:
    """What this rank should load of a model that will be sharded, to keep on `device`. None with only one rank."""
    return shards.Share(ranks.rank(), ranks.count(), device) if ranks.count() > 1 else None


def own_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, which is all of one that is not sharded."""
    part: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return part


def shard(
    model: CausalLM, dtype: torch.dtype | None = None, value_head: nn.Module | None = None, *, offload: bool = False
) -> Sharded:
    """Shard a model in place, a layer at a time. It may be whole, or loaded with `own_share`.

    The shards keep their type; `dtype` is what they are gathered and computed in. With `offload` they are on the host.
    Quantized weights cannot be divided, so every rank keeps all of them.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

    device = model.device
    root = Sharded(model, value_head)
    mesh = init_device_mesh(device.type, (ranks.count(),))
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offloading = CPUOffloadPolicy(pin_memory=device.type == "cuda") if offload else OffloadPolicy()
    quantized = {weight for weight in model.parameters() if is_quantized(weight)}
    if value_head:
        fully_shard(value_head, mesh=mesh, offload_policy=offloading)
    for module in (*reversed(blocks_of(model)), root):  # the root comes last, and takes the weights that are left
        shards.fill_in(module)
        fully_shard(
            module,
            mesh=mesh,
            mp_policy=precision,
            offload_policy=offloading,
            reshard_after_forward=True,
            ignored_params=quantized,
        )
    return root
