"""The fast path's decoder for models that have recurrent layers beside their attention."""

import dataclasses
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from tercet.models.memory import SPARE_STATES
from tercet.models.trees import EMPTY_STATE, FIRST_STATE, Ints
from tercet.models.vision import ImageSpan
from tercet_explorer.engine.torch.pooled import PooledDecoder
from tercet_explorer.engine.torch.runner import Runner

_LEAST_BRANCH = 16  # tokens that a prompt must share with another, to be worth a state of their own


class StatePool:
    """Hands out the numbers of recurrent states, and knows which prefix each was last left by.

    A prefix is named by its last slot in the KV cache's prefix tree. Nothing here touches a tensor.
    """

    def __init__(self, states: int, slots: int) -> None:
        numbers = range(FIRST_STATE, FIRST_STATE + states)
        self._unheld = OrderedDict.fromkeys(numbers)  # least recently used first
        self._state_after = np.full(slots + 1, EMPTY_STATE, np.int32)  # by slot
        self._slot_of: dict[int, int] = {}  # by state

    @property
    def room(self) -> int:
        return len(self._unheld)

    def take(self) -> int:
        """Hold a state that may be overwritten."""
        state, _ = self._unheld.popitem(last=False)
        slot = self._slot_of.pop(state, None)
        if slot is not None and self._state_after[slot] == state:
            self._state_after[slot] = EMPTY_STATE
        return state

    def hold(self, state: int) -> None:
        self._unheld.pop(state, None)

    def release(self, state: int) -> None:
        if state != EMPTY_STATE:
            self._unheld[state] = None

    def remember(self, slots: Ints, state: int) -> None:
        """Note that a state follows the prefix in these slots."""
        self._slot_of[state] = int(slots[-1])
        self._state_after[slots[-1]] = state

    def forget(self, slots: Ints) -> None:
        """Note that these slots are about to hold other tokens."""
        self._state_after[slots] = EMPTY_STATE

    def deepest(self, slots: Ints) -> tuple[int, int]:
        """The longest start of a prefix that has a state: its length, and that state."""
        known = np.flatnonzero(self._state_after[slots] != EMPTY_STATE)
        if not len(known):
            return 0, EMPTY_STATE
        return int(known[-1]) + 1, int(self._state_after[slots[known[-1]]])


class HybridDecoder(PooledDecoder):
    """Also decides which recurrent state each row and segment has.

    A cached prefix is of use only up to a token whose state was kept. States are kept at the end of a prompt and of a
    reply, and where a prompt leaves an earlier one, as tasks do after their system prompt.
    """

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._clear_states()

    def _clear_states(self) -> None:
        self.states = StatePool(self.sizes.states, self.sizes.slots)
        self._state_of_row: dict[int, int] = {}
        self._copies: list[tuple[Ints, Ints, int]] = []  # rows, their states, and the state to copy into them
        self._needed_by_prefill: list[int] = []

    def prefill(self) -> None:
        super().prefill()
        assert self.runner.states
        for rows, numbers, source in self._copies:  # only now are all of their sources computed
            self.runner.states.seat(rows, numbers, source)
        for state in self._needed_by_prefill:
            self.states.release(state)
        self._copies, self._needed_by_prefill = [], []

    def dismiss(self, row: int, tokens: Ints) -> None:
        super().dismiss(row, tokens)
        state = self._state_of_row.pop(row)
        if length := self._lengths[row]:
            self.states.remember(self.slots.find(tokens[:length]), state)
        self.states.release(state)

    def reset(self) -> None:
        super().reset()
        self._clear_states()

    def _cached(self, tokens: Ints) -> Ints:
        slots = super()._cached(tokens)
        length, _ = self.states.deepest(slots)
        return slots[:length]

    def _rows_that_fit(self, missing: int, new_tokens: int) -> int:
        return max(0, min(super()._rows_that_fit(missing, new_tokens), self.states.room - SPARE_STATES))

    def _take_slots(self, count: int) -> Ints:
        slots = super()._take_slots(count)
        self.states.forget(slots)
        return slots

    def _plan_prefill(self, tokens: Ints, cached: Ints, images: Sequence[ImageSpan]) -> Ints:
        branch = len(self.slots.find(tokens))
        if len(cached) + _LEAST_BRANCH <= branch < len(tokens):
            cached = self._plan_segment(tokens[:branch], cached, images)
        return self._plan_segment(tokens, cached, images)

    def _plan_segment(self, tokens: Ints, cached: Ints, images: Sequence[ImageSpan]) -> Ints:
        """Plan one segment, which goes on from the state after the cached tokens, and leaves a state of its own."""
        before = self._hold_state_after(tokens[: len(cached)])
        after = self.states.take()
        self._needed_by_prefill.append(after)
        slots = super()._plan_prefill(tokens, cached, images)
        self._segments[-1] = dataclasses.replace(self._segments[-1], state_before=before, state_after=after)
        self.states.remember(self.slots.find(tokens), after)
        return slots

    def _seat(self, rows: Ints, tokens: Ints, slots: Ints, images: Sequence[ImageSpan]) -> None:
        super()._seat(rows, tokens, slots, images)
        source = self._hold_state_after(tokens[:-1])
        numbers = [self.states.take() for _ in rows]
        self._state_of_row.update(zip(rows.tolist(), numbers, strict=True))
        self._copies.append((rows, np.array(numbers), source))

    def _hold_state_after(self, tokens: Ints) -> int:
        """Keep the state after these tokens until the next prefill is done, and return it."""
        length, state = self.states.deepest(self.slots.find(tokens))
        assert length == len(tokens)
        self.states.hold(state)
        self._needed_by_prefill.append(state)
        return state
