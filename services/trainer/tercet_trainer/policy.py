"""The model that is trained, with its optimiser, and the frozen models that it is compared with."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tercet.config import Config
from tercet.errors import TercetError
from tercet.models import CausalLM, lora, lora_targets, memory
from tercet.models.fast_path import use_fast_path
from tercet.models.loading import choose_device, choose_dtype, layers_of, load_model
from tercet.models.speedups import compiler_for
from tercet_trainer.parallel import ranks
from tercet_trainer.parallel.sharding import Sharded, own_share, shard
from tercet_trainer.state.saved_weights import SavedWeights
from tercet_trainer.step import startup
from tercet_trainer.step.logprobs import LogProbScorer
from tercet_trainer.step.optimizer import MasterOptimizer
from tercet_trainer.step.packing import filler
from tercet_trainer.step.sizing import first_limit

_HOST = torch.device("cpu")


def load_base(config: Config) -> CausalLM:
    """Load the model to train: in float32, for the optimiser's sake, unless only an adapter will be trained.

    One of several ranks loads only its share. The float32 weights of an offloaded run never reach the device.
    """
    dtype = choose_dtype(config) if config.model.lora else torch.float32
    share = own_share(_HOST if config.optimizer.offload else choose_device(config))
    if config.optimizer.offload and not share and not config.model.lora:
        config = config.on_device("cpu")
    return load_model(config, config.model.path, dtype, share)


class Policy:
    def __init__(self, config: Config, model: CausalLM) -> None:
        self._config, self.model = config, model
        # Where the model computes. `model.device` is where it is kept, which may be the host.
        self.device: torch.device = choose_device(config) if config.optimizer.offload else model.device
        is_alone, offload = ranks.count() == 1, config.optimizer.offload
        fast = is_alone and use_fast_path(model)  # before it is cast, since the trial is stricter in float32
        # An adapter changes the layers of `model` in place.
        self._adapted: CausalLM = _add_adapter(config, model) if config.model.lora else model
        dtype = torch.float32 if config.model.lora else choose_dtype(config)
        self.saved = SavedWeights(self._adapted, dtype)
        value_head = _value_head(model) if config.algorithm.advantage == "gae" else None
        if is_alone:
            sharded = None
            self.optimizer = MasterOptimizer(model, dtype, value_head, offload_from=self.device if offload else None)
        else:
            sharded = shard(model, None if config.model.lora else dtype, value_head, offload=offload)
            self.optimizer = MasterOptimizer(model, torch.float32, value_head)
            fast = _use_fast_path_together(sharded)
        self._start = _copy_trained(model) if _compares_with_an_adapter(config) else None
        compiler = compiler_for(self.device, "the trainer") if fast else None
        scorer = LogProbScorer(model, fast, value_head, sharded)
        self.scorer = startup.speed_up(scorer, choose_dtype(config), compiler, self.device)
        if sharded:  # FSDP learns what is trained in its first pass, which must not be one with the adapter off
            with torch.no_grad():
                self.scorer(filler())
        if config.optimizer.gradient_checkpointing:
            _recompute_layers(model)
        self.limit = first_limit(config, model, self.device, is_fast=fast, is_compiled=compiler is not None)
        if compiler:
            startup.check_compiled(self.scorer, choose_dtype(config), compiler, self.limit, self.device, self.optimizer)
            memory.release_cached(self.device)  # an engine may be about to start on this GPU
        self.teacher = self._frozen(config.algorithm.teacher, "the teacher") if config.algorithm.teacher else None
        self._reference: LogProbScorer | None = None

    @contextmanager
    def reference(self) -> Iterator[LogProbScorer]:
        """The model as the run found it."""
        if self._config.model.lora:
            with _swapped_in(self.model, self._start) if self._start else self._adapted.disable_adapter():
                yield dataclasses.replace(self.scorer, value_head=None)
        else:
            self._reference = self._reference or self._frozen(self._config.model.path, "the reference")
            yield self._reference

    def _frozen(self, source: str, name: str) -> LogProbScorer:
        dtype = choose_dtype(self._config)
        model = load_model(self._config, source, dtype, own_share(self.device)).requires_grad_(False)
        sharded = shard(model) if ranks.count() > 1 else None
        fast = _use_fast_path_together(sharded) if sharded else use_fast_path(model)
        compiler = compiler_for(self.device, name) if fast else None
        scorer = startup.speed_up(LogProbScorer(model, fast, sharded=sharded), dtype, compiler, self.device)
        if compiler:
            startup.check_compiled(scorer, dtype, compiler, self.limit, self.device)
        return scorer


def _add_adapter(config: Config, model: CausalLM) -> CausalLM:
    if ranks.rank() == 0:
        lora_targets.note_rules(config.run_dir)
    return lora.adapt(config, model)


def _use_fast_path_together(sharded: Sharded) -> bool:
    """As `use_fast_path`, whose trial needs the weights of all ranks. They all compute the same, and so agree."""
    with torch.no_grad():
        return bool(sharded(partial(use_fast_path, sharded.model)))


def _compares_with_an_adapter(config: Config) -> bool:
    """Whether the reference has the adapter that the run began with, where others have none."""
    return bool(config.model.lora) and config.algorithm.needs_reference and lora.is_adapter(Path(config.model.path))


def _copy_trained(model: CausalLM) -> dict[str, Tensor]:
    return {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}


@contextmanager
def _swapped_in(model: CausalLM, weights: dict[str, Tensor]) -> Iterator[None]:
    """Give a model other values for its trained weights, for a while."""

    def assign(values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            parameters[name].detach().copy_(value)

    parameters, trained = dict(model.named_parameters()), _copy_trained(model)
    assign(weights)
    try:
        yield
    finally:
        assign(trained)


def _value_head(model: CausalLM) -> torch.nn.Linear:
    head = torch.nn.Linear(model.get_output_embeddings().weight.shape[1], 1, device=model.device, dtype=torch.float32)
    for parameter in head.parameters():
        torch.nn.init.zeros_(parameter)
    return head


def _recompute_layers(model: CausalLM) -> None:
    """transformers' own switch works only in training mode, which would also turn dropout on."""
    if not (layers := layers_of(model)):
        raise TercetError(f"optimizer.gradient_checkpointing: {type(model).__name__} does not mark its layers for it.")
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
