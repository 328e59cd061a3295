"""Move small arrays to a device and back without waiting for it. A GPU that is waited for runs out of work."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    """A copy of the array on the device. On CUDA the copy is queued behind the work that is under way."""
    tensor = torch.from_numpy(np.array(array, dtype, order="C"))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Download:
    """Copies of tensors on their way to the host, as they are once the work queued so far is done."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        on_cuda = tensors[0].is_cuda
        self._copies = [tensor.to("cpu", non_blocking=on_cuda, copy=True) for tensor in tensors]
        self._done = torch.cuda.current_stream(tensors[0].device).record_event() if on_cuda else None

    def has_arrived(self) -> bool:
        return self._done is None or bool(self._done.query())

    def wait(self) -> list[NDArray[Any]]:
        """Block until the copies have arrived, and return them."""
        if self._done:
            self._done.synchronize()
        return [copy.numpy() for copy in self._copies]
