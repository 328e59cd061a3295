"""Lay experiences out in micro-batches, with no padding and each prompt once."""

import heapq
import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tercet.experience import Experience
from tercet.models.attention import Segment


@dataclass
class MicroBatch:
    experiences: list[Experience] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    # For each token with a loss, in order: the packed position whose hidden state predicts it.
    predictors: list[int] = field(default_factory=list)
    size: int = 0

    def add_segment(self, tokens: Sequence[int], parent: int | None = None) -> None:
        self.segments.append(Segment(tokens, parent))
        self.size += len(tokens)


def pack(
    groups: Iterable[Sequence[Experience]], max_tokens: int, *, whole_groups: bool = False
) -> Iterator[MicroBatch]:
    """Every experience must have a token with a loss. One that is longer than `max_tokens` goes alone."""
    batch = MicroBatch()
    for group in groups:
        for shared, piece, size in _pieces(group, sys.maxsize if whole_groups else max_tokens):
            if batch.size and batch.size + size > max_tokens:
                yield batch
                batch = MicroBatch()
            _add(batch, piece, shared)
    if batch.size:
        yield batch


def pack_evenly(
    groups: Sequence[Sequence[Experience]], max_tokens: int, ranks: int, *, whole_groups: bool = False
) -> list[list[MicroBatch]]:
    """For each rank, equally many micro-batches of about equally many tokens. A rank with too little gets fillers."""
    share = math.ceil(sum(size for group in groups for *_, size in _pieces(group, sys.maxsize)) / ranks)
    limit = sys.maxsize if whole_groups else min(max_tokens, share)
    pieces = sorted((piece for group in groups for piece in _pieces(group, limit)), key=lambda piece: -piece[2])
    for rounds in itertools.count(math.ceil(sum(min(size, max_tokens) for *_, size in pieces) / max_tokens / ranks)):
        # The largest piece that is left goes to the emptiest micro-batch.
        loads, places = [(0, place) for place in range(rounds * ranks)], []
        for *_, size in pieces:
            load, place = loads[0]
            if load and load + size > max_tokens:
                break
            heapq.heapreplace(loads, (load + size, place))
            places.append(place)
        else:
            break
    batches = [MicroBatch() for _ in loads]
    for place, (shared, piece, _) in zip(places, pieces, strict=True):
        _add(batches[place], piece, shared)
    batches.sort(key=lambda batch: -batch.size)  # ranks wait for each other in every pass
    return [[batch if batch.size else filler() for batch in batches[rank::ranks]] for rank in range(ranks)]


def filler() -> MicroBatch:
    """The least that can be scored."""
    return next(pack([[Experience([0, 0], prompt_length=1)]], 1))


def _pieces(group: Sequence[Experience], max_tokens: int) -> Iterator[tuple[int, list[Experience], int]]:
    """Split a group that is too large for one micro-batch. Each piece computes the shared prompt again."""
    shared = _shared_length(group)
    piece: list[Experience] = []
    size = shared
    for experience in group:
        own = _input_length(experience) - shared
        # Replies may always take as much room as their prompt, or a long prompt would be computed once for each.
        if piece and size + own > max(max_tokens, 2 * shared):
            yield shared, piece, size
            piece, size = [], shared
        piece.append(experience)
        size += own
    yield shared, piece, size


def _add(batch: MicroBatch, piece: list[Experience], shared: int) -> None:
    parent, prompt_start = len(batch.segments) if shared else None, batch.size
    if shared:
        batch.add_segment(piece[0].tokens[:shared].tolist())
    for experience in piece:
        positions = np.flatnonzero(experience.mask) - 1
        batch.predictors += (positions + np.where(positions < shared, prompt_start, batch.size - shared)).tolist()
        batch.experiences.append(experience)
        if own := experience.tokens[shared : _input_length(experience)].tolist():
            batch.add_segment(own, parent)


def _shared_length(group: Sequence[Experience]) -> int:
    limit = min(experience.prompt_length for experience in group)
    prompts = np.stack([experience.tokens[:limit] for experience in group])
    differing = np.flatnonzero((prompts != prompts[0]).any(axis=0))
    return int(differing[0]) if len(differing) else limit


def _input_length(experience: Experience) -> int:
    """The last token with a loss, and whatever follows it, predicts nothing that counts."""
    return int(np.flatnonzero(experience.mask)[-1])
