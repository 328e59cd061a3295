"""How likely a model finds given replies."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tercet.records.experience import Group
from tercet_trainer.parallel import ranks
from tercet_trainer.step.logprobs import LogProbScorer
from tercet_trainer.step.sizing import MicroBatches


@torch.no_grad()
def log_likelihoods(
    scorer: LogProbScorer, micro_batches: MicroBatches, groups: Sequence[Group], device: torch.device
) -> list[float]:
    """For each of the groups' experiences in order, the summed log-probabilities of its tokens with a loss.

    Every rank calls this. Each computes its share, and all get the whole result.
    """
    experiences = [experience for group in groups for experience in group.experiences]
    places = {experience: place for place, experience in enumerate(experiences)}

    def score_own_share() -> Tensor:
        sums = torch.zeros(len(experiences), device=device)
        for micro in micro_batches.of([group.experiences for group in groups]):
            logprobs = scorer(micro).logprobs  # [the tokens with a loss]
            if micro.is_filler:
                continue
            lengths = [int(experience.mask.sum()) for experience in micro.experiences]
            for experience, own_logprobs in zip(micro.experiences, logprobs.split(lengths), strict=True):
                sums[places[experience]] = own_logprobs.sum()
        return sums

    return ranks.add_up(micro_batches.halve_until_it_fits(score_own_share)).tolist()
