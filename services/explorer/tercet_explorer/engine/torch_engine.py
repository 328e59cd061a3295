"""The torch engine: one version of the weights, and a thread that decodes for many callers."""

import asyncio
import math
import queue
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from tercet import folders
from tercet.config import Config
from tercet.errors import TercetError
from tercet.models.attention import IMPLEMENTATION, use_fast_path
from tercet.models.loading import choose_dtype, load_model, share_threads, vocab_size
from tercet.service import SerialThread
from tercet_explorer.engine.decoders import FastDecoder, PlainDecoder
from tercet_explorer.engine.prepack import prepack
from tercet_explorer.engine.scheduler import Request, Scheduler


class WrongVersionError(Exception):
    """The engine does not hold the weights that a request needs."""


class PromptTooLongError(ValueError):
    """The prompt leaves no room for a reply."""


class TorchEngine:
    """Only `run` touches the model, on its own thread. Callers hand it work through a queue."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._commands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._pending: dict[Request, asyncio.Future[None]] = {}
        self._scheduler: Scheduler | None = None
        self._fast: bool | None = None
        self._vocab_size = self._context = 0
        self.version: int | None = None

    async def run(self) -> None:
        try:
            await SerialThread("engine")(self._work, asyncio.get_running_loop())
        finally:
            self._commands.put(None)

    async def load(self, folder: Path, version: int, end_token: int | None) -> None:
        """Replace the weights. Requests still under way fail, since they asked for the old ones."""
        self.version = None
        for request, done in self._pending.items():
            request.cancelled = True
            if not done.done():
                done.set_exception(WrongVersionError(f"the explorer moved on to version {version}"))
        loop, loaded = asyncio.get_running_loop(), asyncio.Event()
        self._commands.put(partial(self._load, folder, end_token))
        self._commands.put(partial(loop.call_soon_threadsafe, loaded.set))
        await loaded.wait()
        self.version = version

    async def generate(self, request: Request, version: int | None = None) -> int:
        """Fill in `request.replies`, and return the version that they came from."""
        held = self.version
        if held is None or version not in (None, held):
            raise WrongVersionError(f"the explorer holds {'no weights yet' if held is None else f'version {held}'}")
        self._check(request.prompt)
        request.max_new_tokens = min(request.max_new_tokens, self._context - len(request.prompt))
        self._pending[request] = done = asyncio.get_running_loop().create_future()
        self._commands.put(partial(self._add, request))
        try:
            await done
        finally:
            request.cancelled = True  # frees its rows, if the caller left early
            del self._pending[request]
        return held

    def _check(self, prompt: Sequence[int]) -> None:
        if not prompt:
            raise ValueError("the prompt has no tokens")
        if len(prompt) >= self._context:
            raise PromptTooLongError(f"the prompt has {len(prompt):,} tokens; the model's context is {self._context:,}")
        if min(prompt) < 0 or max(prompt) >= self._vocab_size:
            raise ValueError(f"the prompt holds a token id outside the vocabulary of {self._vocab_size:,}")

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        share_threads(self._config, "explorer")
        while True:
            if self._scheduler and not self._scheduler.idle and self._commands.empty():
                for request in self._scheduler.step():
                    if not all(math.isfinite(value) for reply in request.replies for value in reply.logprobs):
                        raise TercetError(
                            "The model's logits are not finite. Its weights have diverged or are damaged."
                        )
                    loop.call_soon_threadsafe(self._finish, request)
            elif command := self._commands.get():
                command()
            else:
                return

    def _add(self, request: Request) -> None:
        assert self._scheduler
        self._scheduler.add(request)

    def _finish(self, request: Request) -> None:
        if (done := self._pending.get(request)) and not done.done():
            done.set_result(None)

    def _load(self, folder: Path, end_token: int | None) -> None:
        config = self._config
        self._scheduler = None  # so that two sets of weights are never in memory together
        folders.verify(folder)
        model = load_model(config, folder, choose_dtype(config)).requires_grad_(False)
        if self._fast is None:
            self._fast = use_fast_path(model)
        elif self._fast:
            model.set_attn_implementation(IMPLEMENTATION)
        prepack(model)
        declared = model.generation_config.eos_token_id
        end_tokens = {end_token, *(declared if isinstance(declared, list) else [declared])}
        self._vocab_size = vocab_size(model)
        self._context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30
        self._scheduler = Scheduler(
            FastDecoder(model) if self._fast else PlainDecoder(model),
            {token for token in end_tokens if token is not None},
            max_rows=1 if config.deterministic else config.rollout.max_sequences,
        )
