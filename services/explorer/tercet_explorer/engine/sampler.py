"""Draw one token for each row of logits."""

from collections.abc import Sequence

import torch
from torch import Tensor


def sample(logits: Tensor, temperatures: Sequence[float], uniforms: Sequence[float]) -> tuple[list[int], list[float]]:
    """Tokens, and their log-probabilities under the distribution drawn from. `logits` is [rows, vocabulary].

    Each row inverts its cumulative distribution at its own uniform number, so its token does not depend on the
    other rows or on the device's random generator.
    """
    logits = logits.float()
    if not any(temperatures):
        return logits.argmax(dim=-1).tolist(), [0.0] * len(logits)
    temperature, uniform = torch.tensor([temperatures, uniforms], device=logits.device)[..., None]  # [rows, 1]
    greedy = temperature == 0
    if any(each != 1 for each in temperatures):
        logits = logits / temperature.masked_fill(greedy, 1)
    probabilities = logits.softmax(dim=-1)
    cumulative = probabilities.cumsum(dim=-1)
    # The first token that reaches a point above 0 cannot be one of probability 0.
    point = (uniform * cumulative[:, -1:]).clamp(min=torch.finfo(torch.float32).tiny)
    tokens = torch.searchsorted(cumulative, point).clamp(max=logits.shape[1] - 1)
    if not all(temperatures):
        tokens = torch.where(greedy, logits.argmax(dim=-1, keepdim=True), tokens)
    logprobs = probabilities.gather(1, tokens).log().masked_fill(greedy, 0)
    return tokens[:, 0].tolist(), logprobs[:, 0].tolist()
