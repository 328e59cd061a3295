"""A model's log-probabilities of the tokens that have a loss."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tercet.models.attention import PackedAttention
from tercet.models.loading import Model, vocab_size
from tercet_trainer import ranks
from tercet_trainer.packing import MicroBatch, filler

# Logits dwarf every other activation. They are made a chunk at a time, and those past the budget are not kept
# for the backward pass but made again, so their memory does not grow with vocabulary x length.
CHUNK_LOGITS = 1 << 25
KEPT_CHUNKS = 4
_CACHED_LOGITS = 1 << 20  # a CPU makes several passes over this many without going to memory


@dataclass(frozen=True)
class Scored:
    """One experience, at its own temperature. All are [loss tokens]."""

    logprobs: Tensor
    entropies: Tensor
    values: Tensor | None


@dataclass(frozen=True)
class Scorer:
    model: Model
    fast: bool
    value_head: torch.nn.Module | None = None
    sharded: torch.nn.Module | None = None

    def __call__(self, batch: MicroBatch, entropy_gradient: bool = False) -> list[Scored]:
        work = partial(self._score, batch, entropy_gradient)
        return [Scored(*each) for each in (self.sharded(work) if self.sharded else work())]

    def _score(self, batch: MicroBatch, entropy_gradient: bool) -> list[tuple[Tensor, Tensor, Tensor | None]]:
        model = self.model
        sampled = [experience.tokens[experience.mask == 1] for experience in batch.experiences]
        lengths = [len(each) for each in sampled]
        targets = torch.tensor(np.concatenate(sampled), dtype=torch.long, device=model.device)
        temperatures = np.repeat([each.temperature for each in batch.experiences], lengths)
        divisors = torch.tensor(temperatures, dtype=torch.float32, device=model.device)
        if self.fast:
            hidden = PackedAttention(batch.segments).run(model)[batch.predictors]  # [loss tokens, hidden]
            logprobs, entropies = self._in_chunks(hidden, targets, divisors, entropy_gradient)
        else:
            logits, hidden = self._plain(batch)
            logprobs, entropies = _from_logits(lambda same: same, logits, targets, divisors, entropy_gradient)
        values = self.value_head(hidden.float())[:, 0].split(lengths) if self.value_head else [None] * len(lengths)
        return list(zip(logprobs.split(lengths), entropies.split(lengths), values, strict=True))

    def _in_chunks(
        self, hidden: Tensor, targets: Tensor, divisors: Tensor, entropy_gradient: bool
    ) -> tuple[Tensor, Tensor]:
        head, rows = self.model.get_output_embeddings(), max(1, CHUNK_LOGITS // vocab_size(self.model))
        chunks = zip(hidden.split(rows), targets.split(rows), divisors.split(rows), strict=True)
        scored = [
            _from_logits(head, *chunk, entropy_gradient)
            if index < KEPT_CHUNKS
            else checkpoint(_from_logits, head, *chunk, entropy_gradient, use_reentrant=False)
            for index, chunk in enumerate(chunks)
        ]
        logprobs, entropies = zip(*scored, strict=True)
        return torch.cat(logprobs), torch.cat(entropies)

    def _plain(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Logits and, for a value head, hidden states, from the model's own forward pass over each whole sequence."""
        logits, hidden = [], []
        # Sharded weights are gathered for each pass, so every rank must make as many.
        spare = max(ranks.gather(len(batch.experiences))) - len(batch.experiences)
        for experience in batch.experiences + spare * filler().experiences:
            predictors = (np.flatnonzero(experience.mask) - 1).tolist()
            ids = torch.tensor(
                experience.tokens[None, : predictors[-1] + 1], dtype=torch.long, device=self.model.device
            )
            output = self.model(input_ids=ids, use_cache=False, output_hidden_states=bool(self.value_head))
            logits.append(output.logits[0, predictors])
            hidden.append(output.hidden_states[-1][0, predictors] if self.value_head else torch.empty(0))
        used = len(batch.predictors)
        return torch.cat(logits)[:used], torch.cat(hidden)[:used]


def _from_logits(
    head: Callable[[Tensor], Tensor], inputs: Tensor, targets: Tensor, temperatures: Tensor, entropy_gradient: bool
) -> tuple[Tensor, Tensor]:
    logits = head(inputs)  # [rows, vocabulary]
    if not entropy_gradient:
        scored: tuple[Tensor, Tensor] = _LogProbs.apply(logits, targets, temperatures)  # type: ignore[no-untyped-call]
        return scored
    logprobs = (logits.float() / temperatures[:, None]).log_softmax(dim=-1)
    return logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(dim=-1)


class _LogProbs(torch.autograd.Function):
    """The targets' log-probabilities, and entropies with no gradient. It keeps one tensor, in the logits' own type."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
        slopes = torch.empty_like(logits)  # each token's probability, less 1 for the target
        chosen, entropies = (temperatures.new_empty(len(logits)) for _ in range(2))
        rows = max(1, _CACHED_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits)
        is_tempered = bool((temperatures != 1).any())
        for part in (slice(start, start + rows) for start in range(0, len(logits), rows)):
            block = logits[part].float()
            logprobs = (block / temperatures[part, None] if is_tempered else block).log_softmax(dim=-1)
            chosen[part] = logprobs.gather(1, targets[part, None])[:, 0]
            slopes[part] = probabilities = logprobs.exp()
            entropies[part] = -logprobs.mul_(probabilities).nansum(dim=-1)
        slopes.scatter_(1, targets[:, None], chosen.expm1().to(slopes.dtype)[:, None])
        context.save_for_backward(slopes, temperatures)
        context.mark_non_differentiable(entropies)
        return chosen, entropies

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        slopes, temperatures = context.saved_tensors
        return slopes * (-gradients[0] / temperatures).to(slopes.dtype)[:, None], None, None
