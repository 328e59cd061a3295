"""From token losses to one loss. Each takes the episodes' lengths, and returns the weight of each one's tokens."""

from collections.abc import Sequence


def token_mean(lengths: Sequence[int], max_new_tokens: int) -> list[float]:
    return [1 / sum(lengths)] * len(lengths)


def episode_mean(lengths: Sequence[int], max_new_tokens: int) -> list[float]:
    return [1 / (length * len(lengths)) for length in lengths]


def episode_sum(lengths: Sequence[int], max_new_tokens: int) -> list[float]:
    return [1 / len(lengths)] * len(lengths)


def constant(lengths: Sequence[int], max_new_tokens: int) -> list[float]:
    return [1 / (max_new_tokens * len(lengths))] * len(lengths)
