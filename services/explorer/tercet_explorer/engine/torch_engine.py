"""The torch engine: one version of the weights, and a thread that decodes for many callers."""

import asyncio
import math
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future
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
from tercet_explorer.engine.scheduler import Request, Scheduler, Weights


class WrongVersionError(Exception):
    """The engine does not hold the weights that a request needs."""


class PromptTooLongError(ValueError):
    """The prompt leaves no room for a reply."""


class TorchEngine:
    """Only `run` touches the model, on its own thread. Callers hand it work through a queue."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._commands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._pending: dict[Request, tuple[asyncio.Future[None], int | None]] = {}
        self._scheduler = Scheduler(max_rows=1 if config.deterministic else config.rollout.max_sequences)
        self._fast: bool | None = None
        self._vocab_size = self._context = 0
        self._version: int | None = None

    async def run(self) -> None:
        try:
            await SerialThread("engine")(self._work, asyncio.get_running_loop())
        finally:
            self._commands.put(None)

    async def load(self, folder: Path | None, version: int, end_token: int | None) -> None:
        """Replace the weights with a published folder's, or the untrained ones.

        Requests that named the old version fail. The others wait, and go on under the new one.
        """
        self._version = None
        for request, (done, wanted) in self._pending.items():
            if wanted is not None and not done.done():
                request.cancelled = True
                done.set_exception(WrongVersionError(f"the explorer moved on to version {version}"))
        loaded: Future[None] = Future()

        def command() -> None:
            try:
                self._load(folder, version, end_token)
                loaded.set_result(None)
            except Exception as error:  # raised again in the caller
                loaded.set_exception(error)

        self._commands.put(command)
        await asyncio.wrap_future(loaded)
        self._version = version

    async def generate(self, request: Request, version: int | None = None) -> int:
        """Fill in `request.replies`, and return the oldest version that they came from."""
        if not self._context or version not in (None, self._version):
            held = "no weights now" if self._version is None else f"version {self._version}"
            raise WrongVersionError(f"the explorer holds {held}")
        self._check(request.prompt)
        request.max_new_tokens = min(request.max_new_tokens, self._context - len(request.prompt))
        done = asyncio.get_running_loop().create_future()
        self._pending[request] = done, version
        self._commands.put(partial(self._scheduler.add, request))
        try:
            await done
        finally:
            request.cancelled = True  # frees its rows, if the caller left early
            del self._pending[request]
        return min(request.versions)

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
            if not self._scheduler.idle and self._commands.empty():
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

    def _finish(self, request: Request) -> None:
        if request in self._pending and not (done := self._pending[request][0]).done():
            done.set_result(None)

    def _load(self, folder: Path | None, version: int, end_token: int | None) -> None:
        config = self._config
        self._scheduler.use(None)  # so that two sets of weights are never in memory together
        if folder:
            folders.verify(folder)
        model = load_model(config, folder or config.model.path, choose_dtype(config)).requires_grad_(False)
        if self._fast is None:
            self._fast = use_fast_path(model)
        elif self._fast:
            model.set_attn_implementation(IMPLEMENTATION)
        prepack(model)
        declared = model.generation_config.eos_token_id
        end_tokens = {end_token, *(declared if isinstance(declared, list) else [declared])}
        self._vocab_size = vocab_size(model)
        self._context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30
        decoder = FastDecoder(model) if self._fast else PlainDecoder(model)
        self._scheduler.use(Weights(version, decoder, {token for token in end_tokens if token is not None}))
