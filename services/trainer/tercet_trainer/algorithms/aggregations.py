"""From token losses to one loss. Each takes the episodes' lengths, and returns the weight of each one's tokens."""

from collections.abc import Sequence


def token_mean(lengths: Sequence[int], max_new_tokens: int) -> list[float]:
    """Every token of the update counts the same."""
    return [1 / sum(lengths)] * len(lengths)


def episode_mean(lengths: Sequence[int], max_new_tokens: int) -> list[float]:
    """Every episode counts the same, however long it is."""
    return [1 / (length * len(lengths)) for length in lengths]


def episode_sum(lengths: Sequence[int], max_new_tokens: int) -> list[float]:
    """The mean over the episodes of the sum over their tokens."""
    return [1 / len(lengths)] * len(lengths)


def constant(lengths: Sequence[int], max_new_tokens: int) -> list[float]:
    """As `episode_sum`, over a length that does not depend on what was sampled."""
    return [1 / (max_new_tokens * len(lengths))] * len(lengths)


BY_NAME = {"token_mean": token_mean, "episode_mean": episode_mean, "episode_sum": episode_sum, "constant": constant}
