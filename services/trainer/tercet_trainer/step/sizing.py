"""The size of a micro-batch, which halves when the trainer runs out of memory."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from tercet.errors import is_out_of_memory
from tercet.experience import Experience
from tercet.models import memory
from tercet_trainer import ranks
from tercet_trainer.step.packing import Limit, MicroBatch, pack, pack_evenly

log = logging.getLogger(__name__)

T = TypeVar("T")


class MicroBatches:
    def __init__(self, limit: Limit, device: torch.device, *, whole_groups: bool) -> None:
        self.limit, self._device, self._whole_groups = limit, device, whole_groups
        self._latest: MicroBatch | None = None

    def of(self, groups: Sequence[Sequence[Experience]]) -> Iterator[MicroBatch]:
        """This rank's micro-batches."""
        if not groups:
            return
        if ranks.count() == 1:
            batches = pack(groups, self.limit, whole_groups=self._whole_groups)
        else:
            batches = iter(
                pack_evenly(groups, self.limit, ranks.count(), whole_groups=self._whole_groups)[ranks.rank()]
            )
        for batch in batches:
            self._latest = batch
            yield batch

    def halve_until_it_fits(self, work: Callable[[], T], undo: Callable[[], None] | None = None) -> T:
        """Do work on micro-batches. If it runs out of memory, undo it, and do it again with smaller ones.

        Raises once a smaller limit cannot help. With several ranks it raises at once, since the others are by then
        waiting in an exchange that this one has left.
        """
        while True:
            self._latest = None
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not (is_out_of_memory(error) and self._can_halve()):
                    raise
            assert self._latest
            gc.collect()  # here, where the error no longer holds the pass's tensors
            if undo:
                undo()
            memory.release_cached(self._device)
            self.limit = Limit(max(1, min(self.limit.tokens, self._latest.size) // 2), is_strict=True)
            log.warning("Out of memory in the trainer. It goes on with micro-batches of %d tokens.", self.limit.tokens)

    def _can_halve(self) -> bool:
        is_least = self.limit == Limit(1, is_strict=True)
        return ranks.count() == 1 and self._latest is not None and len(self._latest.experiences) > 1 and not is_least
