"""Continuous batching: requests join, rows leave and weights change between any two tokens."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from tercet_explorer.engine.base import Reply, Request
from tercet_explorer.engine.decoders import Decoder
from tercet_explorer.engine.sampler import cut_off, likeliest, sample

# Bounds the activations of one prefill, and how long it holds up rows that are decoding.
MAX_PREFILL_TOKENS = 2048


@dataclass(frozen=True)
class Weights:
    version: int
    decoder: Decoder
    end_tokens: Collection[int]


class Scheduler:
    def __init__(self, max_rows: int) -> None:
        """A request with more samples than `max_rows` runs alone."""
        self._max_rows = max_rows
        self._weights: Weights | None = None
        self._waiting: deque[Request] = deque()
        self._rows: list[tuple[Request, Reply]] = []

    @property
    def idle(self) -> bool:
        return not self._weights or not (self._waiting or self._rows)

    def watched(self) -> set[Request]:
        return {request for request, _ in self._rows if request.watched}

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def use(self, weights: Weights | None) -> None:
        """Replies under way go back to the front of the queue, to be continued from their token ids."""
        self._waiting.extendleft(reversed(dict.fromkeys(request for request, _ in self._rows)))
        self._weights, self._rows = weights, []

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """Run one forward pass, and return the requests that it completed."""
        weights = self._weights
        assert weights
        if admitted := self._admit():
            rows = [(request, reply) for request in admitted for reply in request.unfinished()]
            starts = [(request.prompt, [reply.tokens for reply in request.unfinished()]) for request in admitted]
            self._rows += rows
            _extend(rows, weights.decoder.prefill(starts), weights)
        elif self._rows:
            _extend(self._rows, weights.decoder.decode([reply.tokens[-1] for _, reply in self._rows]), weights)
        return self._drop_finished(weights.decoder)

    def _admit(self) -> list[Request]:
        admitted: list[Request] = []
        rows, tokens = len(self._rows), 0
        while self._waiting:
            request = self._waiting[0]
            if not request.cancelled and (replies := request.unfinished()):
                size = len(request.prompt) + sum(len(reply.tokens) for reply in replies)
                if (rows and rows + len(replies) > self._max_rows) or (tokens and tokens + size > MAX_PREFILL_TOKENS):
                    break
                admitted.append(request)
                rows, tokens = rows + len(replies), tokens + size
            self._waiting.popleft()
        return admitted

    def _drop_finished(self, decoder: Decoder) -> list[Request]:
        ended = [row for row, (request, reply) in enumerate(self._rows) if reply.finish_reason or request.cancelled]
        if not ended:
            return []
        requests = dict.fromkeys(self._rows[row][0] for row in ended)
        # The last row fills each gap, so that few rows of the cache have to move.
        order = list(range(len(self._rows)))
        for row in reversed(ended):
            order[row] = order[-1]
            order.pop()
        decoder.keep(order)
        self._rows = [self._rows[row] for row in order]
        return [request for request in requests if not request.unfinished()]


def _extend(rows: list[tuple[Request, Reply]], logits: Tensor, weights: Weights) -> None:
    if cut := {row: each for row, (each, _) in enumerate(rows) if each.temperature and (each.top_p < 1 or each.top_k)}:
        settings = zip(*((each.temperature, each.top_p, each.top_k) for each in cut.values()), strict=True)
        logits[list(cut)] = cut_off(logits[list(cut)], *settings)
    if asking := {row: each for row, (each, _) in enumerate(rows) if each.likeliest}:
        temperatures, most = (
            [each.temperature for each in asking.values()],
            max(each.likeliest for each in asking.values()),
        )
        for row, tokens in zip(asking, likeliest(logits[list(asking)], temperatures, most), strict=True):
            rows[row][1].likeliest.append(tokens)
    drawn = sample(logits, [request.temperature for request, _ in rows], [reply.numbers.random() for _, reply in rows])
    for (request, reply), token, logprob in zip(rows, *drawn, strict=True):
        request.extend(reply, token, logprob, weights.version, weights.end_tokens)
