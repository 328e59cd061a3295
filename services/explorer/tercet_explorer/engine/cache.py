"""Keys and values of the sequences being decoded."""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from tercet.models.attention import Attend, PackedAttention
from tercet_explorer.engine.kernel import BLOCK, kernel_for


class _Rows:
    """Live rows are always the first ones, so that a step attends over all of them in one call."""

    def __init__(self) -> None:
        self.lengths: list[int] = []
        self._layers: dict[int, list[Tensor]] = {}  # a key and a value tensor, each [rows, kv heads, positions, dim]

    def fill(self, layer: int, chains: Sequence[list[int]], segments: list[Sequence[Tensor]], in_blocks: bool) -> None:
        """The last rows, each with the segments of keys and of values that its chain names."""
        stored, row = self.layer(layer, segments[0][0], segments[1][0]), len(self.lengths) - len(chains)
        for chain, copies in itertools.groupby(chains):
            count = len(list(copies))
            for kind in (0, 1) if chain else ():
                joined = torch.cat([segments[kind][index] for index in chain], dim=2)
                if in_blocks and kind == 0:  # as the kernel reads keys
                    padded = pad(joined, (0, 0, 0, -joined.shape[2] % BLOCK))
                    joined = padded.unflatten(2, (-1, BLOCK)).mT.reshape(padded.shape)
                stored[kind][row : row + count, :, : joined.shape[2]] = joined
            row += count

    def layer(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """With room for every row, in whole blocks. `key` and `value` show its shape."""
        rows, positions = len(self.lengths), max(self.lengths)
        if layer not in self._layers:
            self._layers[layer] = [each.new_zeros(0, each.shape[1], 0, each.shape[3]) for each in (key, value)]
        had_rows, _, had_positions, _ = self._layers[layer][0].shape
        if had_rows < rows or had_positions < positions:
            room = had_positions if had_positions >= positions else _in_whole_blocks(positions + positions // 8)
            for index, old in enumerate(self._layers[layer]):
                # Zeros, because a masked position still must not hold NaN.
                self._layers[layer][index] = new = old.new_zeros(max(had_rows, rows), old.shape[1], room, old.shape[3])
                new[:had_rows, :, :had_positions] = old
        return self._layers[layer]

    def keep(self, order: Sequence[int]) -> None:
        self.lengths = [self.lengths[source] for source in order]
        if not order:
            self._layers.clear()  # the trainer may need the memory
        if moved := [target for target, source in enumerate(order) if target != source]:
            sources, longest = [order[target] for target in moved], _in_whole_blocks(max(self.lengths))
            for stored in itertools.chain(*self._layers.values()):
                stored[moved, :, :longest] = stored[sources, :, :longest]


def _in_whole_blocks(positions: int) -> int:
    return positions + -positions % BLOCK


class KeyValueCache:
    """A layer that our kernel serves keeps each prompt once, apart from its replies. Others keep whole rows."""

    def __init__(self) -> None:
        self._whole, self._prompts, self._replies = _Rows(), _Rows(), _Rows()
        self._prompt_of: list[int] = []  # for each row

    @property
    def lengths(self) -> list[int]:
        return self._whole.lengths

    def storing(self, packed: PackedAttention, rows: Sequence[int]) -> Attend:
        """Wrap the attention over packed segments so that it also fills new rows, each with the segment it names."""
        chains = [[index for index in (packed.segments[last].parent, last) if index is not None] for last in rows]
        places = dict(zip(dict.fromkeys(chain[0] for chain in chains), itertools.count(len(self._prompts.lengths))))
        self._prompt_of += [places[chain[0]] for chain in chains]
        apart = {self._prompts: [[prompt] for prompt in places], self._replies: [chain[1:] for chain in chains]}
        for stored, added in (apart | {self._whole: chains}).items():
            stored.lengths += [sum(packed.lengths[index] for index in chain) for chain in added]
        layers = itertools.count()

        def store(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            layer, for_kernel = next(layers), bool(kernel_for(query, key, value))
            for stored, added in (apart if for_kernel else {self._whole: chains}).items():
                stored.fill(layer, added, [each.split(packed.lengths, dim=2) for each in (key, value)], for_kernel)
            return packed(query, key, value, scale)

        return store

    def extending(self, device: torch.device, dtype: torch.dtype) -> Attend:
        """The attention for one new token in each row."""
        pairs = zip(self._replies.lengths, self._prompt_of, strict=True)
        table = torch.tensor([(length, prompt, self._prompts.lengths[prompt]) for length, prompt in pairs])
        for stored in (self._whole, self._replies):
            stored.lengths = [length + 1 for length in stored.lengths]
        count, longest, layers = len(table), max(self.lengths), itertools.count()

        @functools.cache
        def places() -> tuple[Tensor, Tensor, Tensor]:
            positions = torch.tensor(self.lengths, device=device) - 1
            mask = torch.zeros(count, 1, 1, longest, device=device, dtype=dtype)
            mask.masked_fill_(torch.arange(longest, device=device) > positions[:, None, None, None], -torch.inf)
            return torch.arange(count, device=device), positions, mask

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            layer = next(layers)
            if kernel := kernel_for(query, key, value):
                replies, prompts = (each.layer(layer, key, value) for each in (self._replies, self._prompts))
                return kernel(query, key, value, table, replies, prompts, scale or query.shape[3] ** -0.5)
            (keys, values), (rows, positions, mask) = self._whole.layer(layer, key, value), places()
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
        self._whole.keep(order)
        self._replies.keep(order)
        needed = {self._prompt_of[source] for source in order}
        spare = iter(sorted(prompt for prompt in needed if prompt >= len(needed)))  # these fill the gaps
        kept = [place if place in needed else next(spare) for place in range(len(needed))]
        places = {prompt: place for place, prompt in enumerate(kept)}
        self._prompts.keep(kept)
        self._prompt_of = [places[self._prompt_of[source]] for source in order]
