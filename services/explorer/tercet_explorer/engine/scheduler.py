"""Continuous batching: requests join and rows leave between any two tokens."""

import random
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tercet_explorer.engine.decoders import Decoder
from tercet_explorer.engine.sampler import sample

# Bounds the activations of one prefill, and how long it holds up rows that are decoding.
MAX_PREFILL_TOKENS = 2048


@dataclass
class Reply:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str | None = None


@dataclass(eq=False)
class Request:
    prompt: Sequence[int]
    samples: int
    max_new_tokens: int
    temperature: float
    seed: int
    replies: list[Reply] = field(default_factory=list)
    cancelled: bool = False


@dataclass
class _Row:
    request: Request
    reply: Reply
    numbers: random.Random


class Scheduler:
    def __init__(self, decoder: Decoder, end_tokens: Collection[int], max_rows: int) -> None:
        """A request with more samples than `max_rows` runs alone."""
        self._decoder, self._end_tokens, self._max_rows = decoder, end_tokens, max_rows
        self._waiting: deque[Request] = deque()
        self._rows: list[_Row] = []

    @property
    def idle(self) -> bool:
        return not self._waiting and not self._rows

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """Run one forward pass, and return the requests that it completed."""
        if admitted := self._admit():
            copies = [request.samples for request in admitted]
            logits = self._decoder.prefill([request.prompt for request in admitted], copies)
            rows = [row for request in admitted for row in _rows_for(request)]
            self._rows += rows
            self._extend(rows, logits.repeat_interleave(torch.tensor(copies, device=logits.device), dim=0))
        elif self._rows:
            self._extend(self._rows, self._decoder.decode([row.reply.tokens[-1] for row in self._rows]))
        return self._drop_finished()

    def _admit(self) -> list[Request]:
        admitted: list[Request] = []
        rows, tokens = len(self._rows), 0
        while self._waiting:
            request = self._waiting[0]
            if not request.cancelled:
                no_rows_left = rows and rows + request.samples > self._max_rows
                if no_rows_left or (tokens and tokens + len(request.prompt) > MAX_PREFILL_TOKENS):
                    break
                admitted.append(request)
                rows, tokens = rows + request.samples, tokens + len(request.prompt)
            self._waiting.popleft()
        return admitted

    def _extend(self, rows: list[_Row], logits: Tensor) -> None:
        drawn = sample(logits, [row.request.temperature for row in rows], [row.numbers.random() for row in rows])
        for row, token, logprob in zip(rows, *drawn, strict=True):
            row.reply.tokens.append(token)
            row.reply.logprobs.append(logprob)
            if token in self._end_tokens:
                row.reply.finish_reason = "stop"
            elif len(row.reply.tokens) >= row.request.max_new_tokens:
                row.reply.finish_reason = "length"

    def _drop_finished(self) -> list[Request]:
        ended = [index for index, row in enumerate(self._rows) if row.reply.finish_reason or row.request.cancelled]
        if not ended:
            return []
        requests = dict.fromkeys(self._rows[index].request for index in ended)
        # The last row fills each gap, so that few rows of the cache have to move.
        order = list(range(len(self._rows)))
        for index in reversed(ended):
            order[index] = order[-1]
            order.pop()
        self._decoder.keep(order)
        self._rows = [self._rows[index] for index in order]
        return [request for request in requests if all(reply.finish_reason for reply in request.replies)]


def _rows_for(request: Request) -> list[_Row]:
    request.replies = [Reply() for _ in range(request.samples)]
    return [_Row(request, reply, random.Random(f"{request.seed}/{i}")) for i, reply in enumerate(request.replies)]
