"""Token sequences laid out as a prefix tree, so that what they have in common is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer]


@dataclass(frozen=True)
class Segment:
    """Tokens of a pass that lie side by side and continue one sequence. A pass is segments, end to end."""

    length: int
    # Where the keys of the whole sequence so far are: those of its ancestors, and then its own. In training these are
    # places in the pass, and in sampling slots of the KV cache.
    keys: Ints

    @property
    def first_position(self) -> int:
        return len(self.keys) - self.length


@dataclass(frozen=True)
class Tree:
    """Some sequences as one row of tokens, in which every common prefix occurs once."""

    tokens: Ints  # in depth-first order
    segments: list[Segment]
    places: list[Ints]  # for each sequence, in the order given: where its tokens are in `tokens`


def lay_out(sequences: Sequence[Ints]) -> Tree:
    """Make the prefix tree of some sequences.

    Once they are sorted, each has the most in common with the one before it, and the rest of it is its segment.
    """
    pieces: list[Ints] = []
    segments: list[Segment] = []
    places: dict[int, Ints] = {}
    previous: Ints = np.empty(0, np.int64)
    path: Ints = np.empty(0, np.int64)  # the places of the latest sequence's tokens
    size = 0
    for index in sorted(range(len(sequences)), key=lambda index: sort_key(sequences[index])):
        sequence = sequences[index]
        shared = common_length(previous, sequence)
        added = len(sequence) - shared
        path = np.concatenate([path[:shared], np.arange(size, size + added)])
        if added:
            pieces.append(sequence[shared:])
            segments.append(Segment(added, path))
        places[index] = path
        previous = sequence
        size += added
    return Tree(np.concatenate(pieces), segments, [places[index] for index in range(len(sequences))])


def positions_of(segments: Sequence[Segment]) -> Ints:
    """Each token's position in its own sequence."""
    return np.concatenate([np.arange(segment.first_position, len(segment.keys)) for segment in segments])


def sort_key(sequence: Ints) -> bytes:
    """Orders sequences so that those with a common prefix are neighbours."""
    return sequence.astype(">u4").tobytes()


def common_length(first: Ints, second: Ints) -> int:
    """How many tokens two sequences have in common at their start."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
