"""One token of the gated delta rule in Triton, which changes each state where it lies."""

import triton
import triton.language as tl
from torch import Tensor

from tercet.models.backends.delta_rule import NORM_EPSILON
from tercet.models.recurrent import DeltaInputs, DeltaRule

_VALUE_TILE = 32  # a state's columns do not affect each other, so programs share them out


def step(inputs: DeltaInputs, states: Tensor, numbers: Tensor) -> Tensor:
    """Write each row's token into its state, and read that."""
    rows, heads, value_dim = inputs.value.shape
    _, key_heads, key_dim = inputs.key.shape
    output = inputs.value.new_empty(rows, heads, value_dim)
    sizes = constants(DeltaRule(heads, key_heads, key_dim, value_dim))
    tensors = [tensor.contiguous() for tensor in inputs.tensors()]
    step_columns[rows, heads, triton.cdiv(value_dim, _VALUE_TILE)](*tensors, output, states, numbers, **sizes)
    return output


def constants(rule: DeltaRule) -> dict[str, float]:
    """The sizes that `step_columns` is compiled for."""
    return {
        "HEADS": rule.heads,
        "SHARING": rule.heads // rule.key_heads,
        "KEY_DIM": rule.key_dim,
        "VALUE_DIM": rule.value_dim,
        "KEY_TILE": int(triton.next_power_of_2(rule.key_dim)),
        "VALUE_TILE": _VALUE_TILE,
        "QUERY_SCALE": rule.key_dim**-0.5,
        "EPSILON": NORM_EPSILON,
    }


@triton.jit  # type: ignore[untyped-decorator]
def step_columns(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    log_decays: tl.tensor,
    rates: tl.tensor,
    output: tl.tensor,
    states: tl.tensor,
    numbers: tl.tensor,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
    EPSILON: tl.constexpr,
) -> None:
    """One row, one head, and one tile of its state's columns."""
    row, head = tl.program_id(0), tl.program_id(1)
    place = row * HEADS + head
    key_dims, value_dims = tl.arange(0, KEY_TILE), tl.program_id(2) * VALUE_TILE + tl.arange(0, VALUE_TILE)
    is_key, is_value = key_dims < KEY_DIM, value_dims < VALUE_DIM
    key_places = place // SHARING * KEY_DIM + key_dims
    query = tl.load(queries + key_places, mask=is_key, other=0.0).to(tl.float32)
    key = tl.load(keys + key_places, mask=is_key, other=0.0).to(tl.float32)
    query = query * QUERY_SCALE / tl.sqrt(tl.sum(query * query, 0) + EPSILON)
    key = key / tl.sqrt(tl.sum(key * key, 0) + EPSILON)
    value = tl.load(values + place * VALUE_DIM + value_dims, mask=is_value, other=0.0).to(tl.float32)

    own_state = states + (tl.load(numbers + row) * HEADS + head) * KEY_DIM * VALUE_DIM
    cells, is_cell = key_dims[:, None] * VALUE_DIM + value_dims[None, :], is_key[:, None] & is_value[None, :]
    state = tl.load(own_state + cells, mask=is_cell, other=0.0) * tl.exp(tl.load(log_decays + place).to(tl.float32))
    written = (value - tl.sum(key[:, None] * state, 0)) * tl.load(rates + place).to(tl.float32)
    state += key[:, None] * written[None, :]
    tl.store(own_state + cells, state, mask=is_cell)
    tl.store(output + place * VALUE_DIM + value_dims, tl.sum(query[:, None] * state, 0), mask=is_value)
