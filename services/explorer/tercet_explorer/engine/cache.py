"""Keys and values of the sequences being decoded, one row each."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tercet.models.attention import Attend, PackedAttention

_POSITION_BLOCK = 64


class KeyValueCache:
    """Live rows are always the first ones, so that a step attends over all of them in one call."""

    def __init__(self) -> None:
        self.lengths: list[int] = []
        self._layers: list[list[Tensor]] = []  # a key and a value tensor, each [rows, kv heads, positions, dim]

    def storing(self, packed: PackedAttention, rows: Sequence[int]) -> Attend:
        """Wrap the attention over packed segments so that it also fills new rows, each with the segment it names."""
        chains = [[index for index in (packed.segments[last].parent, last) if index is not None] for last in rows]
        first_row, layers = len(self.lengths), itertools.count()
        self.lengths += [sum(packed.lengths[index] for index in chain) for chain in chains]

        def store(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            for stored, new in zip(self._room(next(layers), key, value, max(self.lengths)), (key, value), strict=True):
                segments, row = new.split(packed.lengths, dim=2), first_row
                for chain, copies in itertools.groupby(chains):
                    count, joined = len(list(copies)), torch.cat([segments[index] for index in chain], dim=2)
                    stored[row : row + count, :, : joined.shape[2]] = joined
                    row += count
            return packed(query, key, value, scale)

        return store

    def extending(self, device: torch.device, dtype: torch.dtype) -> Attend:
        """The attention for one new token in each row."""
        positions = torch.tensor(self.lengths, device=device)
        self.lengths = [length + 1 for length in self.lengths]
        count, longest = len(self.lengths), max(self.lengths)
        rows = torch.arange(count, device=device)
        mask = torch.zeros(count, 1, 1, longest, device=device, dtype=dtype)
        mask.masked_fill_(torch.arange(longest, device=device) > positions[:, None, None, None], -torch.inf)
        layers = itertools.count()

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            keys, values = self._room(next(layers), key, value, longest)
            keys[rows, :, positions] = key[0].transpose(0, 1)
            values[rows, :, positions] = value[0].transpose(0, 1)
            # Heads that share a key head go in as its queries, so the cache is read once for all of them.
            grouped = query[0].transpose(0, 1).reshape(count, key.shape[1], -1, query.shape[3])
            output = scaled_dot_product_attention(
                grouped, keys[:count, :, :longest], values[:count, :, :longest], mask, scale=scale
            )
            return output.reshape(1, count, query.shape[1], -1)

        return attend

    def keep(self, order: Sequence[int]) -> None:
        """Row i becomes what row order[i] was. The other rows are dropped."""
        self.lengths = [self.lengths[source] for source in order]
        if not order:
            self._layers.clear()  # the trainer may need the memory
        if moved := [target for target, source in enumerate(order) if target != source]:
            sources, longest = [order[target] for target in moved], max(self.lengths)
            for layer in self._layers:
                for stored in layer:
                    stored[moved, :, :longest] = stored[sources, :, :longest]

    def _room(self, layer: int, key: Tensor, value: Tensor, positions: int) -> list[Tensor]:
        if layer == len(self._layers):
            self._layers.append([each.new_zeros(0, each.shape[1], 0, each.shape[3]) for each in (key, value)])
        had_rows, _, had_positions, _ = self._layers[layer][0].shape
        if had_rows < len(self.lengths) or had_positions < positions:
            rows = max(had_rows, len(self.lengths))
            positions = had_positions if had_positions >= positions else positions + positions // 8 + _POSITION_BLOCK
            for index, old in enumerate(self._layers[layer]):
                # Zeros, because a masked position still must not hold NaN.
                self._layers[layer][index] = new = old.new_zeros(rows, old.shape[1], positions, old.shape[3])
                new[:had_rows, :, :had_positions] = old
        return self._layers[layer]
