"""The trainer's processes, one for each device. With only one, all of this costs nothing."""

import os
import sys
from datetime import timedelta
from typing import Any

import msgpack
import torch
import torch.distributed as dist
from torch import Tensor

from tercet.config import Config
from tercet.models.loading import choose_device

# Where ranks that one command started find each other. Under torchrun it is unset.
RENDEZVOUS = "TERCET_RENDEZVOUS"
# A rank waits for its next order as long as a served run is idle. One that dies breaks the connection.
_IDLE = timedelta(days=3650)

_orders: dist.ProcessGroup | None = None  # for messages, as opposed to the model's tensors
_background: dist.ProcessGroup | None = None


def rank() -> int:
    """This process's number among the ranks, from 0."""
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    """How many ranks there are."""
    return dist.get_world_size() if dist.is_initialized() else 1


def join(config: Config) -> Config:
    """Connect to the other ranks, and return the config with this one's device. Call it on the thread that trains."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if devices := config.trainer.devices:
        config = config.with_own_device(devices[local_rank % len(devices)])
    elif size > 1 and choose_device(config).type == "cuda":
        config = config.with_own_device(f"cuda:{local_rank}")
    device = choose_device(config)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    if size > 1:
        _connect(size, device)
    return config


def _connect(size: int, device: torch.device) -> None:
    """Make the process groups. It waits until all ranks have come."""
    global _orders, _background
    meeting = os.environ.get(RENDEZVOUS)
    if meeting:  # the ranks are on one host, so they listen on loopback only
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, meeting or "env://", world_size=size, rank=int(os.environ["RANK"]))
    _orders = dist.new_group(backend="gloo", timeout=_IDLE)
    _background = dist.new_group(backend="gloo", timeout=_IDLE)


def background_group() -> dist.ProcessGroup | None:
    """The process group for writing checkpoints, whose exchanges must not get in among those of training."""
    return _background


def order(*message: Any) -> None:
    """Send a message from rank 0 to the others, which get it from `next_order`."""
    if count() > 1:
        _broadcast(message, source=0)


def next_order() -> list[Any]:
    """Wait for rank 0's next message."""
    return list(_broadcast(None, source=0))


def gather(value: Any) -> list[Any]:
    """Every rank's value, on every rank."""
    if count() == 1:
        return [value]
    return [_broadcast(value, source) for source in range(count())]


def add_up(values: Tensor) -> Tensor:
    """Sum a tensor over the ranks in place, and return it."""
    if count() > 1:
        dist.all_reduce(values)
    return values


def _broadcast(value: Any, source: int) -> Any:
    """Return the source rank's value on every rank. It travels as msgpack, since torch's own way is pickle."""
    packed = bytearray(msgpack.packb(value))
    size = torch.tensor(len(packed))
    dist.broadcast(size, source, _orders)
    if rank() != source:
        packed = bytearray(int(size))
    dist.broadcast(torch.frombuffer(packed, dtype=torch.uint8), source, _orders)
    return msgpack.unpackb(packed)
