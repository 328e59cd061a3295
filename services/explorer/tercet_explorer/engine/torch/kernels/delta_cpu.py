"""One token of the gated delta rule in C, compiled for this CPU and this model when it is first needed."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from tercet.models.backends.delta_rule import NORM_EPSILON
from tercet.models.recurrent import DeltaInputs
from tercet_explorer.engine.torch.kernels import c_library


def step(inputs: DeltaInputs, states: Tensor, numbers: Tensor) -> Tensor:
    """Write each row's token into its state, and read that."""
    rows, heads, value_dim = inputs.value.shape
    _, key_heads, key_dim = inputs.key.shape
    output = states.new_empty(rows, heads, value_dim)
    tensors = (*(tensor.float().contiguous() for tensor in inputs.tensors()), output, states, numbers)
    function = _compiled(heads, key_heads, key_dim, value_dim)
    function(*(tensor.data_ptr() for tensor in tensors), rows, NORM_EPSILON, torch.get_num_threads())
    return output.to(inputs.value.dtype)


@functools.cache
def _compiled(heads: int, key_heads: int, key_dim: int, value_dim: int) -> Callable[..., None]:
    """The C function `step`, built for these sizes."""
    sizes = {"HEADS": heads, "KEY_HEADS": key_heads, "KEY_DIM": key_dim, "VALUE_DIM": value_dim}
    function = ctypes.CDLL(str(c_library.build(Path(__file__).with_suffix(".c"), sizes))).step
    # As delta_cpu.c declares them: eight tensors, the rows, the norm's epsilon and the number of threads.
    function.argtypes = [*[ctypes.c_void_p] * 8, ctypes.c_int64, ctypes.c_float, ctypes.c_int64]
    return function
