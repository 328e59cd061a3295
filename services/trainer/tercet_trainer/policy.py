"""The model that is trained, with its optimiser, and the frozen models that it is compared with."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from tercet.config import Config
from tercet.errors import TercetError
from tercet.models import lora, memory
from tercet.models.fast_path import use_fast_path
from tercet.models.loading import Model, choose_dtype, layers_of, load_model
from tercet.models.speedups import compiler_for
from tercet_trainer import ranks
from tercet_trainer.optimizer import MasterOptimizer
from tercet_trainer.sharding import shard
from tercet_trainer.state.saved_weights import SavedWeights
from tercet_trainer.step import startup
from tercet_trainer.step.logprobs import Scorer
from tercet_trainer.step.packing import filler
from tercet_trainer.step.sizing import first_limit


def load_base(config: Config) -> Model:
    """In float32, for the optimiser's sake, unless only an adapter will be trained."""
    return load_model(config, config.model.path, choose_dtype(config) if config.model.lora else torch.float32)


class Policy:
    def __init__(self, config: Config, model: Model) -> None:
        self._config, self.model = config, model
        fast = use_fast_path(model)
        # An adapter changes the layers of `model` in place.
        self._adapted: Model = lora.add_adapter(model, config.model.lora) if config.model.lora else model
        dtype = torch.float32 if config.model.lora else choose_dtype(config)
        self.saved = SavedWeights(self._adapted, dtype)
        value_head = _value_head(model) if config.algorithm.advantage == "gae" else None
        sharded = shard(model, None if config.model.lora else dtype, value_head) if ranks.count() > 1 else None
        self.optimizer = MasterOptimizer(model, torch.float32 if sharded else dtype, value_head)
        compiler = compiler_for(model.device, "the trainer") if fast else None
        self.scorer = startup.speed_up(Scorer(model, fast, value_head, sharded), choose_dtype(config), compiler)
        if sharded:  # FSDP learns what is trained in its first pass, which must not be one with the adapter off
            with torch.no_grad():
                self.scorer(filler())
        if config.optimizer.gradient_checkpointing:
            _recompute_layers(model)
        self.limit = first_limit(config, model, is_compiled=compiler is not None)
        if compiler:
            startup.check_compiled(self.scorer, choose_dtype(config), compiler, self.limit, self.optimizer)
            memory.release_cached(model.device)  # an engine may be about to start on this GPU
        self.teacher = self._frozen(config.algorithm.teacher, "the teacher") if config.algorithm.teacher else None
        self._reference: Scorer | None = None

    @contextmanager
    def reference(self) -> Iterator[Scorer]:
        """The untrained model."""
        if self._config.model.lora:
            with self._adapted.disable_adapter():
                yield dataclasses.replace(self.scorer, value_head=None)
        else:
            self._reference = self._reference or self._frozen(self._config.model.path, "the reference")
            yield self._reference

    def _frozen(self, source: str, name: str) -> Scorer:
        dtype = choose_dtype(self._config)
        model = load_model(self._config, source, dtype).requires_grad_(False)
        scorer = Scorer(model, use_fast_path(model), sharded=shard(model) if ranks.count() > 1 else None)
        compiler = compiler_for(model.device, name) if scorer.fast else None
        scorer = startup.speed_up(scorer, dtype, compiler)
        if compiler:
            startup.check_compiled(scorer, dtype, compiler, self.limit)
        return scorer


def _value_head(model: Model) -> torch.nn.Linear:
    head = torch.nn.Linear(model.get_output_embeddings().weight.shape[1], 1, device=model.device, dtype=torch.float32)
    for parameter in head.parameters():
        torch.nn.init.zeros_(parameter)
    return head


def _recompute_layers(model: Model) -> None:
    """transformers' own switch works only in training mode, which would also turn dropout on."""
    if not (layers := layers_of(model)):
        raise TercetError(f"optimizer.gradient_checkpointing: {type(model).__name__} does not mark its layers for it.")
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
