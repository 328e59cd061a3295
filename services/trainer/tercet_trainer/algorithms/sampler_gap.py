"""What is done about a sampler whose probabilities differ from the trainer's.

They differ if the sampler has older weights, rounds in another way, or routes a token to other experts.
Every tensor here is [the tokens with a loss].
"""

from torch import Tensor

from tercet.config.algorithm import AlgorithmConfig
from tercet_trainer.algorithms.losses import Tokens


def importance(tokens: Tokens, sampler: Tensor, settings: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Each token's importance weight, cut off at its bounds, and whether it was outside them."""
    log_ratios = tokens.old - sampler
    if settings.importance_by_sequence:
        log_ratios = tokens.sequences.spread(tokens.sequences.sums(log_ratios))
    ratios = log_ratios.exp()
    is_outside = (ratios < settings.importance_floor) | (ratios > settings.importance_cap)
    return ratios.clamp(settings.importance_floor, settings.importance_cap), is_outside


def is_off_policy(tokens: Tokens, sampler: Tensor, settings: AlgorithmConfig) -> Tensor:
    """Whether a token would be made less likely, in a sequence that the policy has already moved far away from."""
    gaps = tokens.sequences.means(sampler - tokens.logprobs.detach())
    return (tokens.advantages < 0) & (tokens.sequences.spread(gaps) > settings.off_policy_mask)
