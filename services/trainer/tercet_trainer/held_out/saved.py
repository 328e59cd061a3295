"""The held-out loss of saved weights, outside any run. It loads one model at a time, and no optimiser."""

import gc
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from tercet.chat.renderer import Chat
from tercet.config import Config
from tercet.models import CausalLM, lora, memory
from tercet.models.fast_path import use_fast_path
from tercet.models.loading import choose_device, choose_dtype, load_model, share_threads
from tercet.models.shape import measure
from tercet.models.vision import vision_of
from tercet.v1.buffer_pb2 import HeldOutRow
from tercet_trainer.held_out.loss import HeldOutLoss, LogLikelihoods
from tercet_trainer.held_out.rows import tokenize
from tercet_trainer.step import startup
from tercet_trainer.step.likelihoods import log_likelihoods
from tercet_trainer.step.logprobs import LogProbScorer
from tercet_trainer.step.packing import Limit
from tercet_trainer.step.sizing import MicroBatches


def measure_saved(config: Config, rows: Iterable[HeldOutRow], weights: Path | None) -> dict[str, float]:
    """The metrics of an exported model or adapter, or with None of `model.path`, which is also DPO's reference."""
    sets = tokenize(config, Chat.of_run(config), rows)
    if not sets:
        return {}
    share_threads(config, "trainer")
    loss = HeldOutLoss(config, sets)
    if loss.needs_reference:
        loss.score_reference(_likelihoods_under(config, _load(config, None)))
        gc.collect()
        memory.release_cached(choose_device(config))
    return loss.measure(_likelihoods_under(config, _load(config, weights)))


def _load(config: Config, weights: Path | None) -> CausalLM:
    dtype = choose_dtype(config)
    if weights and not lora.is_adapter(weights):
        return load_model(config, weights, dtype)
    model = load_model(config, config.model.path, dtype, for_adapter=weights)
    if weights:
        lora.load_adapter(model, weights)  # it changes the model's layers in place
    return model


def _likelihoods_under(config: Config, model: CausalLM) -> LogLikelihoods:
    device = choose_device(config)
    fast = use_fast_path(model)
    scorer = LogProbScorer(model, fast, vision=vision_of(config.model, model))
    scorer = startup.speed_up(scorer, choose_dtype(config), None, device)
    limit = Limit(memory.micro_batch_tokens(config, measure(model), device), shares_prefixes=fast)
    micro_batches = MicroBatches(config, limit, device, whole_groups=False)
    return partial(log_likelihoods, scorer, micro_batches, device=device)
