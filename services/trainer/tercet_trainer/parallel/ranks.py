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

_orders: dist.ProcessGroup | None = None
_background: dist.ProcessGroup | None = None


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def join(config: Config) -> Config:
    """Waits for the other ranks. Returns the config with this one's device. Call it on the thread that trains."""
    global _orders, _background
    size, local = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_RANK", 0))
    if devices := config.trainer.devices:
        config = config.with_own_device(devices[local % len(devices)])
    elif size > 1 and choose_device(config).type == "cuda":
        config = config.with_own_device(f"cuda:{local}")
    if (device := choose_device(config)).type == "cuda":
        torch.cuda.set_device(device.index or 0)
    if size > 1:
        if meeting := os.environ.get(RENDEZVOUS):
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, meeting or "env://", world_size=size, rank=int(os.environ["RANK"]))
        _orders = dist.new_group(backend="gloo", timeout=_IDLE)
        _background = dist.new_group(backend="gloo", timeout=_IDLE)
    return config


def background_group() -> dist.ProcessGroup | None:
    """For the thread that writes checkpoints, whose exchanges must not get in among those of training."""
    return _background


def order(*message: Any) -> None:
    """From rank 0 to the others, which get it from `next_order`."""
    if count() > 1:
        _broadcast(message, 0)


def next_order() -> list[Any]:
    return list(_broadcast(None, 0))


def gather(value: Any) -> list[Any]:
    """Every rank's value, on every rank."""
    return [_broadcast(value, source) for source in range(count())] if count() > 1 else [value]


def add_up(values: Tensor) -> Tensor:
    if count() > 1:
        dist.all_reduce(values)
    return values


def _broadcast(value: Any, source: int) -> Any:
    """As msgpack: torch's own way to send objects is pickle."""
    packed = bytearray(msgpack.packb(value))
    dist.broadcast(size := torch.tensor(len(packed)), source, _orders)
    packed = packed if rank() == source else bytearray(int(size))
    dist.broadcast(torch.frombuffer(packed, dtype=torch.uint8), source, _orders)
    return msgpack.unpackb(packed)
