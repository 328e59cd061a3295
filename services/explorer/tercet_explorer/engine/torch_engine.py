"""The torch engine: one version of the weights, and a thread that decodes for many callers."""

import asyncio
import queue
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from tercet import folders
from tercet.config import Config
from tercet.models import lora
from tercet.models.attention import IMPLEMENTATION, use_fast_path
from tercet.models.loading import Model, choose_dtype, load_model, share_threads, vocab_size
from tercet.service import SerialThread
from tercet_explorer.engine.decoders import FastDecoder, PlainDecoder
from tercet_explorer.engine.prepack import prepack
from tercet_explorer.engine.scheduler import Reply, Request, Scheduler, Weights


class WrongVersionError(Exception):
    """The engine does not hold the weights that a request needs."""


class PromptTooLongError(ValueError):
    """The prompt leaves no room for a reply."""


def check_prompt_length(prompt: Sequence[int], limit: int) -> None:
    if limit and len(prompt) > limit:
        raise PromptTooLongError(f"the prompt has {len(prompt):,} tokens; `tasks.max_prompt_tokens` is {limit:,}")


class TorchEngine:
    """Only `run` touches the model, on its own thread. Callers hand it work through a queue."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._commands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._pending: dict[Request, tuple[asyncio.Event, int | None]] = {}
        self._scheduler = Scheduler(max_rows=1 if config.deterministic else config.rollout.max_sequences)
        self._fast: bool | None = None
        self._adapter: Model | None = None
        self._vocab_size = self.context = 0
        self.version: int | None = None  # of the weights that were last loaded
        self.loading = False
        self.end_tokens: set[int] = set()

    @property
    def replies_under_way(self) -> int:
        return sum(len(request.unfinished()) for request in self._pending)

    async def run(self) -> None:
        try:
            await SerialThread("engine")(self._work, asyncio.get_running_loop())
        finally:
            self._commands.put(None)

    async def load(self, folder: Path | None, version: int, end_token: int | None) -> None:
        """Replace the weights with a published folder's, or the untrained ones.

        Requests that named the old version fail. The others wait, and go on under the new one.
        """
        self.loading = True
        for request, (news, wanted) in self._pending.items():
            if wanted is not None:
                request.cancelled = True
                news.set()
        loaded: Future[None] = Future()

        def command() -> None:
            try:
                self._load(folder, version, end_token)
                loaded.set_result(None)
            except Exception as error:  # raised again in the caller
                loaded.set_exception(error)

        self._commands.put(command)
        await asyncio.wrap_future(loaded)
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
        self._commands.put(partial(self._scheduler.add, request))
        try:
            whole = False
            while not whole:
                await news.wait()
                news.clear()
                whole = not request.unfinished()
                if request.cancelled and not whole:
                    raise WrongVersionError("the explorer moved on to another version")
                yield
        finally:
            request.cancelled = True
            del self._pending[request]

    def end(self, reply: Reply) -> None:
        """Stop extending one reply of a request."""
        self._commands.put(partial(setattr, reply, "finish_reason", "stop"))

    def _check(self, prompt: Sequence[int]) -> None:
        if not prompt:
            raise ValueError("the prompt has no tokens")
        if len(prompt) >= self.context:
            raise PromptTooLongError(f"the prompt has {len(prompt):,} tokens; the model's context is {self.context:,}")
        if min(prompt) < 0 or max(prompt) >= self._vocab_size:
            raise ValueError(f"the prompt holds a token id outside the vocabulary of {self._vocab_size:,}")

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        share_threads(self._config, "explorer")
        while True:
            if not self._scheduler.idle and self._commands.empty():
                if advanced := {*self._scheduler.step(), *self._scheduler.watched()}:
                    loop.call_soon_threadsafe(self._announce, advanced)
            elif command := self._commands.get():
                command()
            else:
                return

    def _announce(self, requests: set[Request]) -> None:
        for request in requests & self._pending.keys():
            self._pending[request][0].set()

    def _load(self, folder: Path | None, version: int, end_token: int | None) -> None:
        self._scheduler.use(None)  # so that two sets of weights are never in memory together
        if folder:
            folders.verify(folder)
        if folder and self._adapter:
            lora.replace_adapter(self._adapter, folder)
            model = self._adapter.get_base_model()
        else:
            model = self._load_model(folder)
        declared = model.generation_config.eos_token_id
        end_tokens = {end_token, *(declared if isinstance(declared, list) else [declared])}
        self._vocab_size = vocab_size(model)
        self.context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30
        decoder = FastDecoder(model) if self._fast else PlainDecoder(model)
        self.end_tokens = {token for token in end_tokens if token is not None}
        self._scheduler.use(Weights(version, decoder, self.end_tokens))

    def _load_model(self, folder: Path | None) -> Model:
        config, adapter = self._config, folder if folder and lora.is_adapter(folder) else None
        source = folder if folder and not adapter else config.model.path
        model = load_model(config, source, choose_dtype(config)).requires_grad_(False)
        if self._fast is None:
            self._fast = use_fast_path(model)
        elif self._fast:
            model.set_attn_implementation(IMPLEMENTATION)
        if adapter:  # never merged: in bfloat16 that would round small updates away, which the trainer does not
            self._adapter = lora.load_adapter(model, adapter)
        prepack(model)
        return model
