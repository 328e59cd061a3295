"""The torch engine: one version of the weights, and a thread that decodes for many callers."""

import asyncio
import gc
import queue
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from tercet import folders
from tercet.config import Config
from tercet.models import lora, memory
from tercet.models.loading import Model, choose_device, choose_dtype, load_model, share_threads, vocab_size
from tercet.service import SerialThread
from tercet_explorer.engine.base import Engine, Reply, Request
from tercet_explorer.engine.torch.decoder import Decoder
from tercet_explorer.engine.torch.prepack import prepack
from tercet_explorer.engine.torch.scheduler import Scheduler, Weights
from tercet_explorer.engine.torch.startup import make_decoder


class TorchEngine(Engine):
    """Only `run` touches the model, on its own thread. Callers hand it work through a queue."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config = config
        self._commands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._scheduler = Scheduler(alone=config.deterministic)
        self._decoder: Decoder | None = None
        self._model: Model = None
        self._adapter: Model | None = None
        self._description: dict[str, str] = {}
        self._is_untrained = False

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
        self._commands.put(partial(self._scheduler.end, reply))

    def _abandon(self, request: Request) -> None:
        self._commands.put(partial(self._scheduler.cancel, request))

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        share_threads(self._config, "explorer")
        while True:
            if not self._scheduler.idle and self._commands.empty():
                if news := self._scheduler.step():
                    loop.call_soon_threadsafe(self._announce, news)
            elif command := self._commands.get():
                command()
            else:
                return

    @torch.no_grad()
    def _replace_weights(self, folder: Path | None, version: int, end_token: int | None) -> None:
        """Copy a version into the model's own tensors if it fits them, which keeps the KV cache's pool and graphs."""
        self._scheduler.use(None)
        if folder and self._adapter:
            lora.replace_adapter(self._adapter, folder)
        elif folder and self._description and self._description == _description(folder):
            self._refill(folder)
        elif folder or not self._is_untrained:
            self._start_anew(folder)
        self._is_untrained = folder is None
        assert self._decoder
        self._end_at(end_token, self._model.generation_config.eos_token_id)
        self._vocab_size = vocab_size(self._model)
        context = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        self.context = context or memory.UNLIMITED_CONTEXT
        self._scheduler.use(Weights(version, self._decoder, self.end_tokens))

    def _refill(self, folder: Path) -> None:
        """Copy in the weights of a folder that differs from the model's in nothing else."""
        parameters = dict(self._model.named_parameters())
        stored: dict[str, Tensor] = {}
        for file in folder.glob("*.safetensors"):
            stored |= load_file(file)
        if _shapes(stored) != _shapes(parameters):  # transformers renames or fuses this model's weights as it loads
            stored = dict(load_model(self._config.on_device("cpu"), folder, self._model.dtype).named_parameters())
        for name, parameter in parameters.items():
            parameter.copy_(stored[name])
        prepack(self._model)

    def _start_anew(self, folder: Path | None) -> None:
        """Load a model, and make a decoder for it."""
        config, device = self._config, choose_device(self._config)
        if self._model:  # so that two sets of weights are never in memory together
            self._is_untrained = False
            self._model = self._adapter = self._decoder = None
            gc.collect()
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)
        adapter = folder if folder and lora.is_adapter(folder) else None
        source = folder if folder and not adapter else config.model.path
        self._model = load_model(config, source, choose_dtype(config)).requires_grad_(False)
        if adapter:  # never merged: in bfloat16 that would round small updates away, which the trainer does not
            self._adapter = lora.load_adapter(self._model, adapter)
        self._decoder = make_decoder(config, self._model)
        self._description = _description(folder)


def _shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _description(folder: Path | None) -> dict[str, str]:
    """The checksums of all but the weights."""
    checksums = folders.checksums(folder) if folder else {}
    return {name: checksum for name, checksum in checksums.items() if not name.endswith(".safetensors")}
