"""Token sequences laid out as a prefix tree, so that what they have in common is computed once."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer]

# Numbers of recurrent states: the one that every sequence starts from, and one to write what nobody will read.
EMPTY_STATE, SCRATCH_STATE = 0, 1
FIRST_STATE = 2


@dataclass(frozen=True)
class Block:
    """Positions of a sequence that see each other in both directions, as an image's do in some models."""

    first: int
    end: int
    in_windowed_layers: bool  # whether it holds in the layers with a window, or in those without


@dataclass(frozen=True)
class Segment:
    """Tokens of a pass that lie side by side and continue one sequence. A pass is segments, end to end."""

    length: int
    # Where the keys of the whole sequence so far are: those of its ancestors, and then its own. In training these are
    # places in the pass, and in sampling slots of the KV cache.
    keys: Ints
    # For recurrent layers, the numbers of the state that it starts from and of the one that it leaves.
    state_before: int = EMPTY_STATE
    state_after: int = SCRATCH_STATE
    blocks: tuple[Block, ...] = ()  # each lies wholly among its own tokens

    @property
    def first_position(self) -> int:
        return len(self.keys) - self.length

    def blocks_in(self, window: int | None) -> list[Block]:
        """The blocks that hold in a layer with this window, or with none."""
        return [block for block in self.blocks if block.in_windowed_layers == bool(window)]


@dataclass(frozen=True)
class Tree:
    """Some sequences as one row of tokens, in which every common prefix occurs once."""

    tokens: Ints  # in depth-first order
    segments: list[Segment]
    places: list[Ints]  # for each sequence, in the order given: where its tokens are in `tokens`
    owners: list[int]  # for each segment: the index of the sequence that it ends


def lay_out(sequences: Sequence[Ints]) -> Tree:
    """Make the prefix tree of some sequences.

    Once they are sorted, each has the most in common with the one before it, and the rest of it is its segment.
    """
    pieces: list[Ints] = []
    segments: list[Segment] = []
    owners: list[int] = []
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
            owners.append(index)
        places[index] = path
        previous = sequence
        size += added
    return Tree(np.concatenate(pieces), segments, [places[index] for index in range(len(sequences))], owners)


def cut_at_branches(segments: Sequence[Segment]) -> list[Segment]:
    """A tree's segments in smaller ones, with their states numbered, so that each begins where its parent ends.

    Attention can read any part of an earlier segment. A recurrent layer can only go on from a state.
    """
    branches = {int(segment.keys[segment.first_position - 1]) for segment in segments if segment.first_position}
    state_after: dict[int, int] = {}  # by the place of a token
    pieces: list[Segment] = []
    for segment in segments:
        own_places = segment.keys[segment.first_position :]
        cuts = segment.first_position + 1 + np.flatnonzero(np.isin(own_places[:-1], list(branches)))
        for first, end in itertools.pairwise([segment.first_position, *cuts.tolist(), len(segment.keys)]):
            before = state_after[int(segment.keys[first - 1])] if first else EMPTY_STATE
            after = FIRST_STATE + len(pieces)
            state_after[int(segment.keys[end - 1])] = after
            pieces.append(Segment(end - first, segment.keys[:end], before, after))
    return pieces


def positions_of(segments: Sequence[Segment]) -> Ints:
    """Each token's position in its own sequence."""
    return np.concatenate([np.arange(segment.first_position, len(segment.keys)) for segment in segments])


def sort_key(sequence: Ints) -> bytes:
    """Orders sequences so that those with a common prefix are neighbours."""
    return sequence.astype(">u8").tobytes()


def common_length(first: Ints, second: Ints) -> int:
    """How many tokens two sequences have in common at their start."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
