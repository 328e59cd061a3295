"""Lay experiences out in micro-batches: prefix trees with no padding, in which a shared prefix is computed once."""

import heapq
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tercet.models.trees import Ints, common_length, lay_out, sort_key
from tercet.models.vision import ImageSpan, marked, spans_of
from tercet.records.experience import Experience

# Attention copies out each sequence's keys, shared ones too. This bounds them, as a multiple of a micro-batch's limit.
_KEYS_A_TOKEN = 64


class MicroBatch:
    """Experiences that go through the model together. Each has at least one token with a loss."""

    def __init__(self, experiences: Sequence[Experience], *, is_filler: bool = False) -> None:
        self.experiences = list(experiences)
        self.is_filler = is_filler
        self.tree = lay_out([inputs_of(experience) for experience in experiences])
        # For each segment, the images of its sequence.
        self.images = [images_of(experiences[owner]) for owner in self.tree.owners]
        self.size = len(self.tree.tokens)
        self.keys = sum(len(places) for places in self.tree.places)  # its size if no prefix were shared
        predictors = [
            places[np.flatnonzero(experience.mask) - 1]
            for experience, places in zip(experiences, self.tree.places, strict=True)
        ]
        self.lengths = [len(places) for places in predictors]  # each experience's tokens with a loss
        # For each token with a loss, in order: the place in the tree whose hidden state predicts it.
        self.predictors = np.concatenate(predictors)


@dataclass(frozen=True)
class Limit:
    """The most tokens in a micro-batch. An experience that is longer goes alone."""

    tokens: int
    # A limit that is not strict stretches to twice a long prompt's length. Otherwise that prompt would fill a
    # micro-batch nearly alone, and be computed again for each of its replies.
    is_strict: bool = False
    # The plain path computes every sequence whole, so there a prompt counts once for each reply.
    shares_prefixes: bool = True

    def under(self, prompt_length: int) -> int:
        """The most tokens in a micro-batch whose experiences share a prompt of this length."""
        if self.is_strict or not self.shares_prefixes:
            return self.tokens
        return max(self.tokens, 2 * prompt_length)

    def size_of(self, experiences: "MicroBatch | _Piece") -> int:
        """The tokens that count towards the limit."""
        return experiences.size if self.shares_prefixes else experiences.keys


_NO_LIMIT = Limit(sys.maxsize)


@dataclass(frozen=True)
class _Piece:
    """Experiences that go into one micro-batch together, in sorted order."""

    experiences: list[Experience]
    first: Ints  # the first one's inputs
    last: Ints  # the last one's inputs
    prompt_length: int  # of the prompt that all have in common
    size: int  # tokens in their tree
    keys: int  # tokens if no prefix were shared

    @classmethod
    def of(cls, experience: Experience) -> Self:
        inputs = inputs_of(experience)
        length = len(inputs)
        return cls([experience], inputs, inputs, experience.prompt_length, size=length, keys=length)

    def followed_by(self, other: "_Piece") -> "_Piece":
        """Both as one piece. `other` comes after this one in sorted order."""
        return _Piece(
            experiences=self.experiences + other.experiences,
            first=self.first,
            last=other.last,
            prompt_length=min(self.prompt_length, other.prompt_length, common_length(self.first, other.first)),
            size=self.size + other.size - common_length(self.last, other.first),
            keys=self.keys + other.keys,
        )

    def fits(self, limit: Limit) -> bool:
        room = limit.under(self.prompt_length)
        return limit.size_of(self) <= room and self.keys <= _KEYS_A_TOKEN * room


def pack(groups: Iterable[Sequence[Experience]], limit: Limit, *, whole_groups: bool = False) -> Iterator[MicroBatch]:
    """Micro-batches for one rank. A group stays together if it fits, and groups that begin alike are neighbours."""
    pieces = _split(groups, _NO_LIMIT if whole_groups else limit)
    for piece in _join(pieces, limit):
        yield MicroBatch(piece.experiences)


def pack_evenly(
    groups: Sequence[Sequence[Experience]], limit: Limit, ranks: int, *, whole_groups: bool = False
) -> list[list[MicroBatch]]:
    """For each rank, equally many micro-batches of about equally many tokens. A rank with too little gets fillers."""
    pieces = _split(groups, _NO_LIMIT)
    (everything,) = _join(pieces, _NO_LIMIT)
    # Every micro-batch computes this much, whatever else is in it.
    shared = everything.prompt_length if limit.shares_prefixes else 0
    if not whole_groups:
        # A group that is larger than one rank's share is split too, or other ranks would be idle.
        unshared = sum(limit.size_of(piece) - shared for piece in pieces)
        share = shared + math.ceil(unshared / ranks)
        pieces = _split(groups, replace(limit, tokens=min(limit.tokens, share)))
    pieces.sort(key=lambda piece: -limit.size_of(piece))
    sizes = [max(1, limit.size_of(piece) - shared) for piece in pieces]
    room = max(1, limit.under(shared) - shared)

    # In a round, every rank computes one micro-batch. Begin with the fewest that could be enough.
    needed_room = sum(min(size, room) for size in sizes)  # a piece that is too large takes just one micro-batch
    rounds = math.ceil(needed_room / room / ranks)
    batch_indices = _deal(sizes, rounds * ranks, room)
    while not batch_indices:
        rounds += 1
        batch_indices = _deal(sizes, rounds * ranks, room)
    members: list[list[Experience]] = [[] for _ in range(rounds * ranks)]
    for index, piece in zip(batch_indices, pieces, strict=True):
        members[index] += piece.experiences
    batches = [MicroBatch(experiences) if experiences else filler() for experiences in members]
    batches.sort(key=lambda batch: -limit.size_of(batch))  # ranks wait for each other in every pass
    return [batches[rank::ranks] for rank in range(ranks)]


def filler() -> MicroBatch:
    """The smallest micro-batch. A rank with no work scores it and ignores the result, to keep in step with the rest."""
    return MicroBatch([Experience([0, 0], prompt_length=1)], is_filler=True)


def inputs_of(experience: Experience) -> Ints:
    """The tokens that go through the model, marked with their images.

    The last token with a loss, and whatever follows it, predict nothing.
    """
    return marked(experience.tokens, images_of(experience))[: _input_length(experience)]


def images_of(experience: Experience) -> list[ImageSpan]:
    """The images among the tokens that go through the model."""
    images = [image for image in experience.images if image.start < _input_length(experience)]
    return spans_of(experience.tokens, images)


def _input_length(experience: Experience) -> int:
    return int(np.flatnonzero(experience.mask)[-1])


def _split(groups: Iterable[Sequence[Experience]], limit: Limit) -> list[_Piece]:
    """Each group as one piece or, if it is too large, as several, which each compute its prompt again."""
    return [piece for group in groups for piece in _join(map(_Piece.of, group), limit)]


def _join(pieces: Iterable[_Piece], limit: Limit) -> list[_Piece]:
    """Sort pieces, and join each to the one before it where they fit together."""
    joined: list[_Piece] = []
    for piece in _sorted(pieces, limit):
        both = joined[-1].followed_by(piece) if joined else None
        if both and both.fits(limit):
            joined[-1] = both
        else:
            joined.append(piece)
    return joined


def _sorted(pieces: Iterable[_Piece], limit: Limit) -> list[_Piece]:
    """Put pieces that begin alike next to each other or, if no prefix is shared, those of a similar size."""
    if limit.shares_prefixes:
        return sorted(pieces, key=lambda piece: sort_key(piece.first))
    return sorted(pieces, key=limit.size_of)


def _deal(sizes: Sequence[int], count: int, room: int) -> list[int] | None:
    """Give each size in turn to the emptiest of `count` micro-batches, and return which. None if one overflows."""
    loads = [(0, index) for index in range(count)]  # a heap, with the emptiest first
    indices = []
    for size in sizes:
        load, index = loads[0]
        if load and load + size > room:
            return None
        heapq.heapreplace(loads, (load + size, index))
        indices.append(index)
    return indices
