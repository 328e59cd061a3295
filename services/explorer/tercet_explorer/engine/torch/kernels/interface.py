"""What every decoding kernel does: store each row's new key and value, and attend over the row's slots."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tercet.models.attention import AttentionLayer
from tercet.models.recurrent import DeltaInputs


@dataclass(frozen=True)
class LayerCache:
    """One layer's part of the KV cache. A slot that no row names may hold anything."""

    keys: Tensor  # [slots, kv heads, key dim]
    values: Tensor  # [slots, kv heads, value dim]

    @classmethod
    def empty(cls, layer: AttentionLayer, slots: int, device: torch.device, dtype: torch.dtype) -> Self:
        keys = torch.empty(slots, layer.kv_heads, layer.key_dim, device=device, dtype=dtype)
        return cls(keys, keys.new_empty(slots, layer.kv_heads, layer.value_dim))

    def store(self, slots: Tensor, key: Tensor, value: Tensor) -> None:
        self.keys.index_put_((slots,), key)
        self.values.index_put_((slots,), value)


@dataclass(frozen=True)
class Places:
    """Where the tokens of a decoding pass are. Rows share a prefix by naming the same slots."""

    table: Tensor  # [all rows, positions], int32: the slot of each token, the new one included
    rows: Tensor  # [tokens], int64, as are the next two
    positions: Tensor
    slots: Tensor
    longest: int | None  # the most positions in a row; None in a graph, which must not depend on it


# (layer, query, key and value as in `Attend`, the layer's cache, the places) -> [tokens, heads, value dim]
Kernel = Callable[[AttentionLayer, Tensor, Tensor, Tensor, LayerCache, Places], Tensor]

# One token of the delta rule for each row: (inputs, the layer's states [states, heads, key dim, value dim], each row's
# number among them) -> [rows, heads, value dim]. It changes the rows' states in place.
DeltaKernel = Callable[[DeltaInputs, Tensor, Tensor], Tensor]
