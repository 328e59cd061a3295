"""The size of a micro-batch, which halves when the trainer runs out of memory."""

import gc
import json
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from tercet import run_folder
from tercet.config import Config
from tercet.errors import is_out_of_memory
from tercet.models import CausalLM, memory
from tercet.models.shape import measure
from tercet.records.experience import Experience
from tercet_trainer.parallel import ranks
from tercet_trainer.step.packing import Limit, MicroBatch, pack, pack_evenly

log = logging.getLogger(__name__)

T = TypeVar("T")

_NOTE_FORMAT = 1


class RestartNeededError(Exception):
    """Ends the trainer's processes in a way that has them started again."""


def first_limit(config: Config, model: CausalLM, device: torch.device, *, is_fast: bool, is_compiled: bool) -> Limit:
    """The limit to start with: the config's, or a lower one that earlier ranks have left. Every rank calls this."""
    own_tokens = memory.micro_batch_tokens(config, measure(model), device, is_compiled=is_compiled)
    tokens = min(ranks.gather(own_tokens))
    noted = min(ranks.gather(_noted_tokens(config) or sys.maxsize))
    if noted <= tokens:
        limit = Limit(noted, is_strict=True, shares_prefixes=is_fast)
    else:
        limit = Limit(tokens, shares_prefixes=is_fast)
    log.info("A micro-batch has up to %d tokens.", limit.tokens)
    return limit


class MicroBatches:
    """Packs groups into micro-batches, under a limit that it lowers when they do not fit in memory."""

    def __init__(self, config: Config, limit: Limit, device: torch.device, *, whole_groups: bool) -> None:
        self._config = config
        self._device = device
        self._whole_groups = whole_groups
        self.limit = limit
        self._latest: MicroBatch | None = None  # the one being computed

    def of(self, groups: Sequence[Sequence[Experience]]) -> Iterator[MicroBatch]:
        """This rank's micro-batches of these groups."""
        if not groups:
            return
        if ranks.count() == 1:
            batches = pack(groups, self.limit, whole_groups=self._whole_groups)
        else:
            by_rank = pack_evenly(groups, self.limit, ranks.count(), whole_groups=self._whole_groups)
            batches = iter(by_rank[ranks.rank()])
        for batch in batches:
            self._latest = batch
            yield batch

    def halve_until_it_fits(self, work: Callable[[], T], undo: Callable[[], None] | None = None) -> T:
        """Do work on micro-batches. If it runs out of memory, undo it, and do it again with smaller ones.

        The error is raised once a smaller limit cannot help. With several ranks, the others are by then waiting in an
        exchange that this one has left. So it leaves the limit in the run folder, and they all start again.
        """
        while True:
            self._latest = None
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or not self._halving_helps():
                    raise
            self._halve()
            log.warning("Out of memory in the trainer. It goes on with micro-batches of %d tokens.", self.limit.tokens)
            if ranks.count() > 1:
                _note_tokens(self._config, self.limit.tokens)
                raise RestartNeededError("The ranks start again, with smaller micro-batches.")
            gc.collect()  # here, where the error no longer holds the pass's tensors
            if undo:
                undo()
            memory.release_cached(self._device)

    def _halving_helps(self) -> bool:
        """Whether a lower limit could make the latest micro-batch any smaller."""
        if not self._latest or len(self._latest.experiences) == 1:
            return False
        is_lowest = self.limit.tokens == 1 and self.limit.is_strict
        return not is_lowest

    def _halve(self) -> None:
        """Lower the limit to half of the latest micro-batch, or of the limit if that is less."""
        assert self._latest
        tokens = min(self.limit.tokens, self.limit.size_of(self._latest))
        self.limit = replace(self.limit, tokens=max(1, tokens // 2), is_strict=True)


def _note_tokens(config: Config, tokens: int) -> None:
    """Leave a limit in the run folder, for the ranks to start again with."""
    note = {"format": _NOTE_FORMAT, "settings": _settings_of(config), "tokens": tokens}
    run_folder.replace_text(config.run_dir / run_folder.MICRO_BATCH, json.dumps(note) + "\n")


def _noted_tokens(config: Config) -> int | None:
    """The limit that ranks with the same settings have left."""
    path = config.run_dir / run_folder.MICRO_BATCH
    note = json.loads(path.read_text()) if path.exists() else {}
    if note.get("format") != _NOTE_FORMAT or note["settings"] != _settings_of(config):
        return None
    return int(note["tokens"])


def _settings_of(config: Config) -> dict[str, object]:
    """The settings that a noted limit holds for."""
    return {
        "ranks": ranks.count(),
        "micro_batch_tokens": config.optimizer.micro_batch_tokens,
        "gradient_checkpointing": config.optimizer.gradient_checkpointing,
    }
