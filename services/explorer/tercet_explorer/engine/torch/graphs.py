"""Record a pass once, and replay it as a CUDA graph: one call from Python in place of a thousand."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from tercet.models.transfers import upload

GRAPH_REPLAY = "Graph replay"

# A wait for the whole device spoils a recording, and compiling waits. So a process's engines do both in turn.
ONE_AT_A_TIME = threading.RLock()

# Records some work. Returns a function that does it again, and the tensors that it then leaves its results in.
GraphRecorder = Callable[[Callable[[], list[Tensor]]], tuple[Callable[[], None], list[Tensor]]]


def padded_size(rows: int) -> int:
    """The size of graph for so many rows. There are four sizes from one power of two to the next."""
    step = max(4, 1 << max(0, rows.bit_length() - 3))
    return rows + -rows % step


@dataclass(frozen=True)
class Graph:
    """A recorded pass, with the tensors that it reads and writes."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    run: Callable[[], None]

    def replay(self, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
        """Run on new inputs. The results last until the next replay of any graph."""
        for tensor, array in zip(self.inputs, arrays, strict=True):
            tensor.copy_(upload(array, tensor.device, array.dtype))
        self.run()
        return self.outputs


class Graphs:
    """A runner's graphs, each recorded when it is first needed."""

    def __init__(self, device: torch.device, recorder: GraphRecorder) -> None:
        self._device, self._recorder = device, recorder
        self._graphs: dict[Hashable, Graph] = {}

    def get(self, key: Hashable, work: Callable[..., list[Tensor]], harmless: Sequence[NDArray[Any]]) -> Graph:
        """The graph with this key. If it is new, it is recorded from `work`, which is run on the harmless inputs."""
        if key not in self._graphs:
            inputs = [upload(array, self._device, array.dtype) for array in harmless]
            with ONE_AT_A_TIME:
                work(*inputs)  # whatever is compiled or set up on first use must not be inside the recording
                run, outputs = self._recorder(lambda: work(*inputs))
            self._graphs[key] = Graph(inputs, outputs, run)
        return self._graphs[key]


class CudaRecorder:
    """Records CUDA graphs. They share their working memory, since only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def __call__(self, work: Callable[[], list[Tensor]]) -> tuple[Callable[[], None], list[Tensor]]:
        graph, usual_stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            # Thread-local, since other engines of this process go on decoding meanwhile.
            with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
                outputs = work()
        finally:
            torch.cuda.set_stream(usual_stream)  # torch stays on ours if the recording fails
        return graph.replay, outputs
