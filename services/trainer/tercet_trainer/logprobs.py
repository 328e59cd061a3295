"""The policy's log-probabilities of the tokens that have a loss."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tercet.models.attention import PackedAttention
from tercet.models.loading import Model, vocab_size
from tercet_trainer.packing import MicroBatch

# Logits dwarf every other activation. They are made a chunk at a time, and those past the budget are not kept
# for the backward pass but made again, so their memory does not grow with vocabulary x length.
CHUNK_LOGITS = 1 << 24
KEPT_CHUNKS = 4


def score(model: Model, batch: MicroBatch, *, fast: bool) -> tuple[Tensor, Tensor]:
    """Log-probabilities at each experience's own temperature, and entropies without gradient. Both [loss tokens]."""
    sampled = [experience.tokens[experience.mask == 1] for experience in batch.experiences]
    targets = torch.tensor(np.concatenate(sampled), dtype=torch.long, device=model.device)
    temperatures = np.repeat([each.temperature for each in batch.experiences], [len(each) for each in sampled])
    divisors = torch.tensor(temperatures, dtype=torch.float32, device=model.device)
    if not fast:
        return _from_logits(lambda logits: logits, _plain_logits(model, batch), targets, divisors)

    hidden = PackedAttention(batch.segments).run(model)[batch.predictors]  # [loss tokens, hidden]
    head, rows = model.get_output_embeddings(), max(1, CHUNK_LOGITS // vocab_size(model))
    chunks = zip(hidden.split(rows), targets.split(rows), divisors.split(rows), strict=True)
    scored = [
        _from_logits(head, *chunk)
        if index < KEPT_CHUNKS
        else checkpoint(_from_logits, head, *chunk, use_reentrant=False)
        for index, chunk in enumerate(chunks)
    ]
    logprobs, entropies = zip(*scored, strict=True)
    return torch.cat(logprobs), torch.cat(entropies)


def _plain_logits(model: Model, batch: MicroBatch) -> Tensor:
    """The model's own forward pass, one whole sequence at a time."""
    rows = []
    for experience in batch.experiences:
        predictors = np.flatnonzero(experience.mask) - 1
        ids = torch.tensor(experience.tokens[None, : predictors[-1] + 1], dtype=torch.long, device=model.device)
        rows.append(model(input_ids=ids, use_cache=False).logits[0, predictors.tolist()])
    return torch.cat(rows)


def _from_logits(
    head: Callable[[Tensor], Tensor], inputs: Tensor, targets: Tensor, temperatures: Tensor
) -> tuple[Tensor, Tensor]:
    logits = head(inputs).float()  # [rows, vocabulary]
    if (temperatures != 1).any():
        logits = logits / temperatures[:, None]
    logprobs = logits.log_softmax(dim=-1)
    with torch.no_grad():
        entropy = -logprobs.exp().mul_(logprobs).nansum(dim=-1)
    return logprobs.gather(1, targets[:, None])[:, 0], entropy
