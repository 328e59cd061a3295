"""The fast path's decoder: rows of any prompt and length in one pass, over one pooled KV cache."""

from collections.abc import Sequence

import numpy as np

from tercet.images.pictures import ImageError
from tercet.models.transfers import Download
from tercet.models.trees import Ints, Segment
from tercet.models.vision import ImageSpan
from tercet_explorer.engine.torch.decoder import Pass, Seating
from tercet_explorer.engine.torch.rows import widened
from tercet_explorer.engine.torch.runner import Runner
from tercet_explorer.engine.torch.slots import SlotPool

# Tokens that each row must still have room for when others join, or they would be preempted at once.
_HEADROOM = 64
# A prefill copies out each segment's keys, cached ones too. This bounds them, as a multiple of its size in tokens.
_KEYS_A_TOKEN = 16


class PooledDecoder:
    """Decides which slots each row reads and writes. The runner does the rest.

    A prefill computes all of a sequence but its last token, which the row's first decoding pass is fed. So only
    decoding passes draw tokens, and a sequence that is cached needs no prefill.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner, self.sizes = runner, runner.sizes
        self.reports_routes = bool(runner.experts)
        self.slots = SlotPool(self.sizes.slots)
        self._table = np.zeros((self.sizes.rows, 0), np.int32)  # [rows, positions]: the host's copy of the runner's
        self._lengths = np.zeros(self.sizes.rows, np.int64)  # how many slots each row holds
        self._running = 0
        self._clear_prefill()

    @property
    def room(self) -> int:
        return self.slots.room

    def admit(self, tokens: Ints, rows: Ints, new_tokens: int, prefill: int, images: Sequence[ImageSpan]) -> Seating:
        if images and images[-1].positions[-1] == len(tokens) - 1:
            raise ImageError("the prompt ends inside an image")
        self.runner.look_at(images)
        prefix = tokens[:-1]
        slots = self._cached(prefix)
        self.slots.hold(slots)
        cached, missing = len(slots), len(prefix) - len(slots)
        count = min(len(rows), self._rows_that_fit(missing, new_tokens))
        has_key_room = not self._segments or self._keys + len(prefix) <= _KEYS_A_TOKEN * self.sizes.prefill
        computed = min(missing, prefill) if count and has_key_room else 0
        if computed:
            computed = _past_image(cached + computed, images) - cached
            slots = self._plan_prefill(prefix[: cached + computed], slots, images)
        if computed < missing:
            count = 0  # what has been computed waits in the prefix tree for the next call
        if count:
            self._seat(rows[:count], tokens, slots, images)
        self.slots.release(slots)
        return Seating(count, computed, cached)

    def prefill(self) -> None:
        tokens, segments, images = self._tokens, self._segments, self._images
        self._clear_prefill()
        if segments:
            self.runner.prefill(np.concatenate(tokens), segments, images)

    def decode(self, work: Pass) -> Download:
        slots = self._take_slots(len(work.rows))
        self._table = widened(self._table, int(work.positions.max()) + 1)
        self._table[work.rows, work.positions] = slots
        self._lengths[work.rows] += 1
        return self.runner.decode(work, slots)

    def dismiss(self, row: int, tokens: Ints) -> None:
        slots = self._table[row, : self._lengths[row]]
        self.slots.remember(tokens[: len(slots)], slots)
        self.slots.release(slots)
        self._running -= 1

    def reset(self) -> None:
        self.slots.clear()
        self._running = 0
        self._clear_prefill()
        if self.runner.vision:
            self.runner.vision.note_new_weights()

    def _clear_prefill(self) -> None:
        self._segments: list[Segment] = []  # of the next prefill
        self._tokens: list[Ints] = []  # of each segment
        self._images: list[Sequence[ImageSpan]] = []  # of each segment's sequence
        self._keys = 0  # that those segments read

    def _cached(self, tokens: Ints) -> Ints:
        """The slots of the longest prefix of the tokens that a prefill can go on from."""
        return self.slots.find(tokens)

    def _take_slots(self, count: int) -> Ints:
        return self.slots.take(count)

    def _rows_that_fit(self, missing: int, new_tokens: int) -> int:
        """How many rows can start on a sequence that needs `missing` more slots. One always can, if it is alone."""
        spare = self.slots.room - missing - self._running * _HEADROOM
        fewest = 0 if self._running else 1
        return max(spare // min(new_tokens, _HEADROOM), fewest)

    def _plan_prefill(self, tokens: Ints, cached: Ints, images: Sequence[ImageSpan]) -> Ints:
        """Have the next prefill compute the tokens that follow the cached ones. Returns the slots of all."""
        added = self._take_slots(len(tokens) - len(cached))
        slots = np.concatenate([cached, added])
        self._tokens.append(tokens[len(cached) :])
        self._segments.append(Segment(len(added), slots))
        self._images.append(images)
        self._keys += len(slots)
        # Already now: each layer stores a pass's keys before it attends, so a later segment of it can share them.
        self.slots.remember(tokens, slots)
        return slots

    def _seat(self, rows: Ints, tokens: Ints, slots: Ints, images: Sequence[ImageSpan]) -> None:
        """Start rows on a sequence. They share the slots, which hold all but its last token."""
        self.slots.hold(slots, len(rows))
        self._table = widened(self._table, len(slots))
        self._table[rows, : len(slots)] = slots
        self._lengths[rows] = len(slots)
        self._running += len(rows)
        self.runner.seat(rows, slots, int(tokens[-1]), images)


def _past_image(end: int, images: Sequence[ImageSpan]) -> int:
    """Where a chunk that should end here can end. An image is computed whole, since its tokens may see each other."""
    for span in images:
        if span.positions[0] < end <= span.positions[-1]:
            return int(span.positions[-1]) + 1
    return end
