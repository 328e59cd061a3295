"""Give a scorer each speed-up that the device has and that passes its check."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from tercet.models.backends.choice import choose_backend, choose_scan
from tercet.models.backends.flash import FlashAttention
from tercet.models.loading import vocab_size
from tercet.models.speedups import Compiler, model_tolerance
from tercet.models.transfers import upload
from tercet.records.experience import Experience
from tercet_trainer.step.logits import LogProbs
from tercet_trainer.step.logprobs import LogProbScorer
from tercet_trainer.step.optimizer import MasterOptimizer
from tercet_trainer.step.packing import Limit, MicroBatch, pack

# The compiler tunes its kernels for the first size that it sees, so the trial is as large as a small micro-batch.
_TRIAL_GROUPS = 15
_TRIAL_REPLIES = 4  # in a group
_TRIAL_PROMPT = 17  # tokens
_TRIAL_REPLY = 31  # tokens


def speed_up(
    scorer: LogProbScorer, dtype: torch.dtype, compiler: Compiler | None, device: torch.device
) -> LogProbScorer:
    """The scorer with the best attention for its device, and compiled once `check_compiled` has passed."""
    if not scorer.fast:
        return scorer
    backend = choose_backend(scorer.model, dtype, device)
    scan_backend = choose_scan(scorer.model, dtype, device)
    if compiler:
        compiler.wrap_layers(scorer.model, with_attention=backend is FlashAttention)
    return dataclasses.replace(scorer, backend=backend, scan_backend=scan_backend, logprobs=LogProbs(compiler))


def check_compiled(
    scorer: LogProbScorer,
    dtype: torch.dtype,
    compiler: Compiler,
    limit: Limit,
    device: torch.device,
    optimizer: MasterOptimizer | None = None,
) -> None:
    """Switch the compiler on if a fixed micro-batch gets the same log-probabilities and, if trained, gradients."""
    batch = _trial_batch(vocab_size(scorer.model), limit)
    weights = upload(np.random.default_rng(0).standard_normal(len(batch.predictors)), device, np.float32)

    def trial() -> list[Tensor]:
        with torch.set_grad_enabled(optimizer is not None):
            scored = scorer(batch)
            results = [scored.logprobs - scored.logprobs.mean(), scored.entropies]
            if optimizer:
                optimizer.discard_gradients()
                loss = (weights * scored.logprobs).mean() + scored.zero_loss()
                loss.backward()
                results.append(optimizer.gradient_norms())
        return [result.detach() for result in results]

    compiler.check(trial, model_tolerance(dtype))
    if optimizer:
        optimizer.discard_gradients()


def _trial_batch(vocabulary: int, limit: Limit) -> MicroBatch:
    """A micro-batch of random tokens, the same every time."""
    numbers = np.random.default_rng(0)
    groups = []
    for prompt in numbers.integers(vocabulary, size=(_TRIAL_GROUPS, _TRIAL_PROMPT)):
        replies = numbers.integers(vocabulary, size=(_TRIAL_REPLIES, _TRIAL_REPLY))
        groups.append([Experience([*prompt, *reply], prompt_length=_TRIAL_PROMPT) for reply in replies])
    return next(pack(groups, limit))
