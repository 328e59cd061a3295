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
    temperature, uniform = _columns(logits, temperatures, uniforms)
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


def cut_off(logits: Tensor, temperatures: Sequence[float], top_ps: Sequence[float], top_ks: Sequence[int]) -> Tensor:
    """The logits with -inf outside each row's `top_k` (0 is all), and then outside its `top_p` of what is left."""
    temperature, top_p, top_k = _columns(logits, temperatures, top_ps, top_ks)
    ranked, order = (logits.float() / temperature).sort(dim=-1, descending=True)
    outside = (torch.arange(logits.shape[1], device=logits.device) >= top_k) & (top_k > 0)
    probabilities = ranked.masked_fill(outside, -torch.inf).softmax(dim=-1)
    outside |= (probabilities.cumsum(dim=-1) - probabilities >= top_p) & (top_p < 1)
    outside[:, 0] = False
    return logits.masked_fill(outside.scatter(1, order, outside), -torch.inf)


def likeliest(logits: Tensor, temperatures: Sequence[float], count: int) -> list[list[tuple[int, float]]]:
    """Each row's likeliest tokens, with their log-probabilities. A greedy row reports those of temperature 1."""
    (temperature,) = _columns(logits, [each or 1 for each in temperatures])
    logprobs, tokens = (logits.float() / temperature).log_softmax(dim=-1).topk(min(count, logits.shape[1]))
    return [list(zip(*row, strict=True)) for row in zip(tokens.tolist(), logprobs.tolist(), strict=True)]


def _columns(logits: Tensor, *values: Sequence[float]) -> Tensor:
    """[len(values), rows, 1]. The type is given because loading a model changes the default for every thread."""
    return torch.tensor(values, dtype=torch.float32, device=logits.device)[..., None]
