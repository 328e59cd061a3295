"""Random requests, cancellations and weight swaps against a small KV cache."""

import functools
from collections import Counter

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from support.decoding import decoder_for, finish, run, scheduler_for, sizes_of
from tercet_explorer.engine.base import Request
from tercet_explorer.engine.torch import pooled
from tercet_explorer.engine.torch.pooled import PooledDecoder
from tercet_explorer.engine.torch.runner import Runner
from tercet_explorer.engine.torch.scheduler import Weights

SLOTS, END_TOKENS = 48, range(3)


@functools.cache
def cold_decoder():
    return decoder_for("some windows")


class Witness(Runner):
    """Notes which sequence each slot was last computed for."""

    def __init__(self, is_late):
        super().__init__(cold_decoder().runner.model, sizes_of(rows=5, slots=SLOTS, prefill=9))
        self.kernel, self.is_late, self.contents = cold_decoder().runner.kernel, is_late, {}

    def prefill(self, tokens, segments, images):
        fed = iter(tokens.tolist())
        for segment in segments:
            for position in range(segment.first_position, len(segment.keys)):
                self.note(segment.keys, position, next(fed))
        return super().prefill(tokens, segments, images)

    def decode(self, work, slots):
        fed = self._last_tokens.tolist()
        results = super().decode(work, slots)
        for row, position in zip(work.rows, work.positions, strict=True):
            self.note(self._table[row].numpy(), position, fed[row])
        results.has_arrived = lambda: not self.is_late
        return results

    def note(self, slots, position, token):
        self.contents[int(slots[position])] = (*(self.contents[int(slots[position - 1])] if position else ()), token)

    def assert_holds(self, tokens, slots):
        tokens = tuple(int(token) for token in tokens)
        assert [self.contents[int(slot)] for slot in slots] == [tokens[: end + 1] for end in range(len(slots))]


class Cache(RuleBasedStateMachine):
    @initialize(is_late=st.booleans())
    def start(self, is_late):
        self.headroom, pooled._HEADROOM = pooled._HEADROOM, 1  # so that rows are often preempted
        self.decoder = PooledDecoder(Witness(is_late))
        self.scheduler, self.requests = scheduler_for(self.decoder, END_TOKENS), []

    @rule(
        data=st.data(),
        added=st.lists(st.integers(3, 4), min_size=1, max_size=14),
        samples=st.integers(1, 6),
        new_tokens=st.integers(1, 18),
    )
    def add(self, data, added, samples, new_tokens):
        """It may continue any earlier reply, or branch off it."""
        earlier = [request.prompt + reply.tokens for request in self.requests for reply in request.replies]
        start = data.draw(st.sampled_from([[], *earlier]))[: data.draw(st.integers(0, 16))]
        self.requests.append(Request(start + added, samples, new_tokens, 1.0, len(self.requests)))
        self.scheduler.add(self.requests[-1])

    @rule(count=st.integers(1, 8))
    def step(self, count):
        for _ in range(count):
            self.scheduler.step()
            self.check()

    @precondition(lambda self: self.requests)
    @rule(data=st.data(), whole=st.booleans())
    def stop_early(self, data, whole):
        request = data.draw(st.sampled_from(self.requests))
        request.was_stopped = True
        if whole:
            self.scheduler.cancel(request)
        else:
            self.scheduler.end(request.replies[-1])

    @rule()
    def swap_weights(self):
        self.scheduler.use(Weights(1, self.decoder, END_TOKENS))
        self.decoder.runner.contents.clear()

    @invariant()
    def check(self):
        slots, rows, witness, holders = self.decoder.slots, self.scheduler._rows, self.decoder.runner, Counter()
        for row in rows.seats:
            own = self.decoder._table[row, : self.decoder._lengths[row]]
            assert np.array_equal(own, witness._table[row, : len(own)])
            witness.assert_holds(rows.tokens(row), own)
            holders.update(own.tolist())
        remembered, unvisited = [], [(slots._root, [], [])]
        while unvisited:
            node, tokens, places = unvisited.pop()
            tokens, places = [*tokens, *node.tokens], [*places, *node.slots]
            witness.assert_holds(tokens, places)
            remembered += node.slots.tolist()
            unvisited += [(child, tokens, places) for child in node.children.values()]
        free = slots._free[: slots._free_count].tolist()
        assert sorted([*free, *remembered, *(holders.keys() - remembered)]) == list(range(1, SLOTS + 1))
        assert slots._holders.tolist() == [holders[slot] for slot in range(SLOTS + 1)]
        assert slots.room == SLOTS - len(holders)

    def teardown(self):
        if not hasattr(self, "decoder"):
            return
        finish(self.scheduler)
        pooled._HEADROOM = self.headroom
        self.check()
        assert self.decoder.room == SLOTS
        for seed, request in enumerate(self.requests):
            again = Request(request.prompt, len(request.replies), request.max_new_tokens, 1.0, seed)
            for reply, cold in zip(request.replies, run(cold_decoder(), [again], END_TOKENS)[0], strict=True):
                assert reply.tokens == (cold[: len(reply.tokens)] if hasattr(request, "was_stopped") else cold)


TestCache = Cache.TestCase
TestCache.settings = settings(derandomize=True, max_examples=25, stateful_step_count=25, deadline=None, database=None)
