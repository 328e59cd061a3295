"""What every engine does: hold one version of the weights, and fill in requests for many callers."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import xxhash
from prometheus_client import Counter

from tercet.errors import TercetError

_TOKENS = Counter("tercet_explorer_tokens", "Tokens sampled")


class WrongVersionError(Exception):
    """The engine does not hold the weights that a request needs."""


class LengthLimitError(ValueError):
    """The prompt leaves no room for a reply."""


def check_prompt_length(prompt: Sequence[int], limit: int) -> None:
    if limit and len(prompt) > limit:
        raise LengthLimitError(f"the prompt has {len(prompt):,} tokens; `tasks.max_prompt_tokens` is {limit:,}")


def check_finite(logprob: float) -> None:
    if not math.isfinite(logprob):
        raise TercetError("The model's logits are not finite. Its weights have diverged or are damaged.")


def derive_seed(seed: int, number: int) -> int:
    """One of many unrelated 64-bit seeds that a seed stands for."""
    return xxhash.xxh3_64_intdigest(f"{seed}/{number}".encode())


@dataclass(eq=False)
class Reply:
    seed: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    likeliest: list[list[tuple[int, float]]] = field(default_factory=list)
    finish_reason: str | None = None


class Request:
    def __init__(self, prompt: Sequence[int], samples: int, max_new_tokens: int, temperature: float, seed: int) -> None:
        self.prompt, self.max_new_tokens, self.temperature = prompt, max_new_tokens, temperature
        self.replies = [Reply(derive_seed(seed, index)) for index in range(samples)]
        self.top_p, self.top_k = 1.0, 0
        self.likeliest = 0  # how many tokens to report at each position
        self.watched = False  # whether its caller wants each token as it comes
        self.versions: set[int] = set()
        # Of the prompt, as far as the engine can tell. What it computes again, as under new weights, counts again.
        self.prefilled_tokens = self.cached_tokens = 0
        self.cancelled = False
        self.refusal: ValueError | None = None

    @property
    def version(self) -> int:
        """The oldest that has drawn a token."""
        return min(self.versions)

    def unfinished(self) -> list[Reply]:
        return [reply for reply in self.replies if not reply.finish_reason]

    def extend(self, reply: Reply, token: int, logprob: float, version: int, end_tokens: Collection[int]) -> None:
        """Other threads read replies, so a token is appended after all that describes it."""
        check_finite(logprob)
        self.versions.add(version)
        reply.logprobs.append(logprob)
        reply.tokens.append(token)
        if token in end_tokens:
            reply.finish_reason = "stop"
        elif len(reply.tokens) >= self.max_new_tokens:
            reply.finish_reason = "length"


class Engine(ABC):
    def __init__(self) -> None:
        self._pending: dict[Request, tuple[asyncio.Event, int | None]] = {}
        self._vocab_size = self.context = 0
        self.version: int | None = None  # of the weights that were last loaded
        self.loading = False
        self.end_tokens: set[int] = set()

    @property
    def replies_under_way(self) -> int:
        return sum(len(request.unfinished()) for request in list(self._pending))  # metrics ask from a thread

    @abstractmethod
    async def run(self) -> None:
        """Must be running for anything else to work. Raises if the engine cannot go on."""

    @abstractmethod
    def end(self, reply: Reply) -> None:
        """Stop extending one reply of a request."""

    async def sleep(self) -> None:
        """Free what memory it can until it is next used."""
        return

    async def load(self, folder: Path | None, version: int, end_token: int | None) -> None:
        """Replace the weights with a whole folder's, or the untrained ones.

        Requests that named the old version fail. The others wait, and go on under the new one.
        """
        self.loading = True
        for request, (news, wanted) in self._pending.items():
            if wanted is not None:
                request.cancelled = True
                news.set()
        await self._load(folder, version, end_token)
        self.version, self.loading = version, False

    async def generate(self, request: Request, version: int | None = None) -> int:
        """Fill in `request.replies`, and return the oldest version that they came from."""
        async for _ in self.follow(request, version):
            pass
        return request.version

    async def follow(self, request: Request, version: int | None = None) -> AsyncGenerator[None, None]:
        """Yields when `request.replies` are whole and, if it is watched, as they grow. Closing it frees their rows."""
        if self.version is None or (version is not None and (self.loading or version != self.version)):
            held = "no weights now" if self.version is None or self.loading else f"version {self.version}"
            raise WrongVersionError(f"the explorer holds {held}")
        self._check(request.prompt)
        request.max_new_tokens = min(request.max_new_tokens, self.context - len(request.prompt))
        self._pending[request] = (news := asyncio.Event()), version
        self._begin(request)
        try:
            whole = False
            while not whole:
                await news.wait()
                news.clear()
                if request.refusal:
                    raise request.refusal
                whole = not request.unfinished()
                if request.cancelled and not whole:
                    raise WrongVersionError("the explorer moved on to another version")
                yield
        finally:
            request.cancelled = True
            del self._pending[request]
            self._abandon(request)
            _TOKENS.inc(sum(len(reply.tokens) for reply in request.replies))

    @abstractmethod
    async def _load(self, folder: Path | None, version: int, end_token: int | None) -> None:
        """Also sets the vocabulary's size, the context and the end tokens."""

    @abstractmethod
    def _begin(self, request: Request) -> None: ...

    def _abandon(self, request: Request) -> None:
        """Stop work on a request whose caller has left. Engines that poll `request.cancelled` need not."""
        return

    def _announce(self, requests: Iterable[Request]) -> None:
        for request in self._pending.keys() & requests:
            self._pending[request][0].set()

    def _end_at(self, *declared: int | list[int] | None) -> None:
        tokens = (token for each in declared for token in (each if isinstance(each, list) else [each]))
        self.end_tokens = {token for token in tokens if token is not None}

    def _check(self, prompt: Sequence[int]) -> None:
        if not prompt:
            raise ValueError("the prompt has no tokens")
        if len(prompt) >= self.context:
            raise LengthLimitError(f"the prompt has {len(prompt):,} tokens; the model's context is {self.context:,}")
        if min(prompt) < 0 or max(prompt) >= self._vocab_size:
            raise ValueError(f"the prompt holds a token id outside the vocabulary of {self._vocab_size:,}")
