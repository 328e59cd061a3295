"""The model that is trained, with its optimiser, and the frozen models that it is compared with."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from tercet.config import Config
from tercet.errors import TercetError
from tercet.models import lora
from tercet.models.attention import use_fast_path
from tercet.models.loading import Model, choose_dtype, load_model
from tercet_trainer.logprobs import Scorer
from tercet_trainer.optimizer import MasterOptimizer


def load_base(config: Config) -> Model:
    """In float32, for the optimiser's sake, unless only an adapter will be trained."""
    return load_model(config, config.model.path, choose_dtype(config) if config.model.lora else torch.float32)


class Policy:
    def __init__(self, config: Config, model: Model) -> None:
        self._config, self.model = config, model
        fast = use_fast_path(model)
        # What `save_pretrained` is called on. An adapter changes the layers of `model` in place.
        self.published: Model = lora.add_adapter(model, config.model.lora) if config.model.lora else model
        value_head = _value_head(model) if config.algorithm.advantage == "gae" else None
        self.optimizer = MasterOptimizer(
            model, torch.float32 if config.model.lora else choose_dtype(config), value_head
        )
        self.scorer = Scorer(model, fast, value_head)
        self.teacher = self._frozen(config.algorithm.teacher) if config.algorithm.teacher else None
        self._reference: Scorer | None = None
        if config.optimizer.gradient_checkpointing:
            _recompute_layers(model)

    @contextmanager
    def reference(self) -> Iterator[Scorer]:
        """The untrained model."""
        if self._config.model.lora:
            with self.published.disable_adapter():
                yield Scorer(self.model, self.scorer.fast)
        else:
            self._reference = self._reference or self._frozen(self._config.model.path)
            yield self._reference

    def _frozen(self, source: str) -> Scorer:
        model = load_model(self._config, source, choose_dtype(self._config)).requires_grad_(False)
        return Scorer(model, use_fast_path(model))


def _value_head(model: Model) -> torch.nn.Linear:
    head = torch.nn.Linear(model.get_output_embeddings().weight.shape[1], 1, device=model.device, dtype=torch.float32)
    for parameter in head.parameters():
        torch.nn.init.zeros_(parameter)
    return head


def _recompute_layers(model: Model) -> None:
    """transformers' own switch works only in training mode, which would also turn dropout on."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise TercetError(f"optimizer.gradient_checkpointing: {type(model).__name__} does not mark its layers for it.")
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
