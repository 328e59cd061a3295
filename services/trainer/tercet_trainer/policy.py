"""The model that is trained, with its optimiser, and the frozen models that it is compared with."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tercet.config import Config
from tercet.errors import TercetError
from tercet.models import CausalLM, classes, lora, lora_targets, memory
from tercet.models.fast_path import use_fast_path
from tercet.models.loading import choose_device, choose_dtype, layers_of, load_model
from tercet.models.speedups import compiler_for
from tercet.models.vision import vision_of
from tercet_trainer.parallel import ranks
from tercet_trainer.parallel.sharding import Sharded, own_share, shard
from tercet_trainer.saved_weights import SavedWeights
from tercet_trainer.step import startup
from tercet_trainer.step.logprobs import LogProbScorer
from tercet_trainer.step.optimizer import MasterOptimizer, computing_dtype
from tercet_trainer.step.packing import filler
from tercet_trainer.step.sizing import first_limit

_HOST = torch.device("cpu")


def load_base(config: Config) -> CausalLM:
    """Load the model to train: in float32, for the optimiser's sake, unless only an adapter will be trained.

    One of several ranks loads only its share. The float32 weights of an offloaded run never reach the device.
    """
    if ranks.rank() == 0:
        classes.note_rules(config.run_dir)
    offload = config.optimizer.offload
    dtype = choose_dtype(config) if config.model.lora else torch.float32
    share = own_share(_HOST if offload else choose_device(config))
    if offload and not share and not config.model.lora:
        config = config.on_device("cpu")
    return load_model(config, config.model.path, dtype, share)


class Policy:
    """A model made ready for training: adapted, sharded and compiled as the config and the device allow.

    `scorer` runs it, `optimizer` updates it, `saved` writes it out, and `limit` is a micro-batch's first size.
    """

    def __init__(
        self, config: Config, model: CausalLM, make_value_head: Callable[[CausalLM], torch.nn.Module | None]
    ) -> None:
        self._config = config
        self.model = model
        offload = config.optimizer.offload
        # Where the model computes. `model.device` is where it is kept, which may be the host.
        self.device: torch.device = choose_device(config) if offload else model.device
        is_alone = ranks.count() == 1
        # The fast path is tried before the model is cast, since the trial is stricter in float32.
        fast = use_fast_path(model) if is_alone else False
        # An adapter changes the layers of `model` in place.
        self._adapted: CausalLM = _add_adapter(config, model) if config.model.lora else model
        dtype = torch.float32 if config.model.lora else choose_dtype(config)
        self.saved = SavedWeights(self._adapted, dtype)

        value_head = make_value_head(model)
        if is_alone:
            sharded = None
            if not config.model.lora:
                _cast_frozen(model, dtype)
            self.optimizer = MasterOptimizer(model, dtype, value_head, offload_from=self.device if offload else None)
        else:
            sharded = shard(model, None if config.model.lora else dtype, value_head, offload=offload)
            self.optimizer = MasterOptimizer(model, torch.float32, value_head)
            fast = _use_fast_path_together(sharded)
        self._first_adapter = _copy_trained(model) if _reference_has_an_adapter(config) else None
        self._frozen_reference: LogProbScorer | None = None  # loaded on first use

        compiler = compiler_for(self.device, "the trainer") if fast else None
        scorer = LogProbScorer(model, fast, value_head, sharded, vision=vision_of(config.model, model))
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

    @contextmanager
    def reference(self) -> Iterator[LogProbScorer]:
        """Yield a scorer for the model as the run found it. Under LoRA that takes no second model."""
        if not self._config.model.lora:
            if not self._frozen_reference:
                self._frozen_reference = self.load_frozen(self._config.model.path, "the reference")
            yield self._frozen_reference
            return
        if self._first_adapter:
            as_it_began = _swapped_in(self.model, self._first_adapter)
        else:
            as_it_began = self._adapted.disable_adapter()
        with as_it_began:
            yield dataclasses.replace(self.scorer, value_head=None)

    def load_frozen(self, source: str, name: str) -> LogProbScorer:
        """Load a model that only scores, sharded and sped up as the policy is. `name` is what the log calls it."""
        dtype = choose_dtype(self._config)
        model = load_model(self._config, source, dtype, own_share(self.device))
        model.requires_grad_(False)
        sharded = shard(model) if ranks.count() > 1 else None
        fast = _use_fast_path_together(sharded) if sharded else use_fast_path(model)
        compiler = compiler_for(self.device, name) if fast else None
        scorer = LogProbScorer(model, fast, sharded=sharded, vision=vision_of(self._config.model, model))
        scorer = startup.speed_up(scorer, dtype, compiler, self.device)
        if compiler:
            startup.check_compiled(scorer, dtype, compiler, self.limit, self.device)
        return scorer


def _add_adapter(config: Config, model: CausalLM) -> CausalLM:
    if ranks.rank() == 0:
        lora_targets.note_rules(config.run_dir)
    return lora.adapt(config, model)


def _cast_frozen(model: CausalLM, dtype: torch.dtype) -> None:
    """Have frozen towers compute in the language model's type. The optimiser casts only what it trains."""
    for name, weight in model.named_parameters():
        if not weight.requires_grad and weight.is_floating_point():
            weight.data = weight.data.to(computing_dtype(model, name, dtype))


def _use_fast_path_together(sharded: Sharded) -> bool:
    """Put a sharded model on the fast path, if it passes the trial. All ranks compute the same, and so agree."""
    with torch.no_grad():
        return bool(sharded(partial(use_fast_path, sharded.model)))


def _reference_has_an_adapter(config: Config) -> bool:
    """Whether a LoRA run needs a reference and began from an adapter. Switching the adapter off is then not enough."""
    return bool(config.model.lora) and config.algorithm.needs_reference and lora.is_adapter(Path(config.model.path))


def _copy_trained(model: CausalLM) -> dict[str, Tensor]:
    return {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}


@contextmanager
def _swapped_in(model: CausalLM, weights: dict[str, Tensor]) -> Iterator[None]:
    """Give a model other values for its trained weights, for a while."""
    parameters = dict(model.named_parameters())

    def assign(values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            parameters[name].detach().copy_(value)

    trained = _copy_trained(model)
    assign(weights)
    try:
        yield
    finally:
        assign(trained)


def _recompute_layers(model: CausalLM) -> None:
    """Switch gradient checkpointing on: each layer computes its activations again in the backward pass.

    transformers' own switch works only in training mode, which would also turn dropout on.
    """
    layers = layers_of(model)
    if not layers:
        raise TercetError(f"optimizer.gradient_checkpointing: {type(model).__name__} does not mark its layers for it.")
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
