"""The torch engine: one version of the weights, and a thread that decodes for many callers."""

import asyncio
import queue
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from safetensors.torch import load_file

from tercet import folders
from tercet.config import Config
from tercet.models import lora
from tercet.models.attention import IMPLEMENTATION, use_fast_path
from tercet.models.loading import Model, choose_dtype, load_model, share_threads, vocab_size
from tercet.service import SerialThread
from tercet_explorer.engine.base import Engine, Reply, Request
from tercet_explorer.engine.decoders import FastDecoder, PlainDecoder
from tercet_explorer.engine.prepack import prepack
from tercet_explorer.engine.scheduler import Scheduler, Weights


class TorchEngine(Engine):
    """Only `run` touches the model, on its own thread. Callers hand it work through a queue."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config = config
        self._commands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._scheduler = Scheduler(max_rows=1 if config.deterministic else config.rollout.max_sequences)
        self._fast: bool | None = None
        self._model: Model = None
        self._adapter: Model | None = None
        self._description: dict[str, str] = {}

    async def run(self) -> None:
        try:
            await SerialThread("engine")(self._work, asyncio.get_running_loop())
        finally:
            self._commands.put(None)

    async def _load(self, folder: Path | None, version: int, end_token: int | None) -> None:
        loaded: Future[None] = Future()

        def command() -> None:
            try:
                self._replace_weights(folder, version, end_token)
                loaded.set_result(None)
            except Exception as error:  # raised again in the caller
                loaded.set_exception(error)

        self._commands.put(command)
        await asyncio.wrap_future(loaded)

    def _begin(self, request: Request) -> None:
        self._commands.put(partial(self._scheduler.add, request))

    def end(self, reply: Reply) -> None:
        self._commands.put(partial(setattr, reply, "finish_reason", "stop"))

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

    def _replace_weights(self, folder: Path | None, version: int, end_token: int | None) -> None:
        self._scheduler.use(None)  # so that two sets of weights are never in memory together
        if folder and self._adapter:
            lora.replace_adapter(self._adapter, folder)
        elif not (folder and self._refill(folder)):
            self._model = None
            self._model, self._description = self._load_model(folder), _description(folder)
        model = self._model
        self._end_at(end_token, model.generation_config.eos_token_id)
        self._vocab_size = vocab_size(model)
        self.context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30
        decoder = FastDecoder(model) if self._fast else PlainDecoder(model)
        self._scheduler.use(Weights(version, decoder, self.end_tokens))

    def _refill(self, folder: Path) -> bool:
        """Give the model that is there a folder's weights, if it differs in nothing else and names them alike."""
        if not self._description or self._description != _description(folder):
            return False
        stored = {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}
        parameters = dict(self._model.named_parameters())
        if parameters.keys() != stored.keys() or any(
            each.shape != stored[name].shape for name, each in parameters.items()
        ):
            return False
        for name, parameter in parameters.items():
            parameter.data = stored[name].to(parameter.device, parameter.dtype)
        prepack(self._model)
        return True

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


def _description(folder: Path | None) -> dict[str, str]:
    """The checksums of all but the weights."""
    checksums = folders.checksums(folder) if folder else {}
    return {name: each for name, each in checksums.items() if not name.endswith(".safetensors")}
