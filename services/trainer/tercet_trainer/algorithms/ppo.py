"""PPO: a policy gradient whose baseline is a learned value for each token.

A value head, one linear layer on the policy's last hidden state, estimates the return V from each token on. Generalised
advantage estimation (GAE) sums up how much better than that things went:

    surprise[t] = reward[t] + gamma * V[t + 1] - V[t]
    A[t] = sum over k of (gamma * gae_lambda)^k * surprise[t + k]

The policy learns from A, standardised over the batch, with the loss of policy_gradient.py. The value head learns the
return R = A + V, and each token's loss gains

    value_weight * max((value - R)^2, (the value clipped to V ± value_clip - R)^2) / 2

The head has a learning rate of its own, `value_lr`. It is in checkpoints, but not in published versions.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tercet.models import CausalLM
from tercet_trainer.algorithms.advantages import discounted, whitened
from tercet_trainer.algorithms.episodes import Floats, TrainingExperience, TrainingGroup, end_to_end, episodes_of
from tercet_trainer.algorithms.policy_gradient import Penalties, PolicyGradient, token_rewards
from tercet_trainer.step.logprobs import Scored
from tercet_trainer.step.tally import Tally


class PPO(PolicyGradient):
    def make_value_head(self, model: CausalLM) -> torch.nn.Module:
        hidden_size = model.get_output_embeddings().weight.shape[1]
        head = torch.nn.Linear(hidden_size, 1, device=model.device, dtype=torch.float32)
        for parameter in head.parameters():
            torch.nn.init.zeros_(parameter)
        return head

    @property
    def needs_old(self) -> bool:
        return True  # that pass also gives the values

    def advantages(self, groups: Sequence[TrainingGroup], penalties: Penalties) -> list[Floats]:
        """GAE, standardised over the batch. It also sets each experience's `returns`."""
        found = []
        for episode in episodes_of(groups):
            values = np.concatenate([experience.values for experience in episode.experiences])
            estimates = gae(token_rewards(episode, penalties), values, self.settings.gamma, self.settings.gae_lambda)
            for experience, returns in episode.split(estimates + values):
                experience.returns = returns
            found.append(estimates)
        return whitened(found)

    def has_gradient(self, group: TrainingGroup) -> bool:
        return True  # the value head learns even where the advantages are 0

    def token_losses(self, experiences: Sequence[TrainingExperience], scored: Scored, tally: Tally) -> Tensor:
        policy_losses = super().token_losses(experiences, scored, tally)
        values = scored.values
        assert values is not None
        old_values = end_to_end([experience.values for experience in experiences], values.device)
        returns = end_to_end([experience.returns for experience in experiences], values.device)
        value_losses = value_loss(values, old_values, returns, self.settings.value_clip)
        tally.note("critic/loss", value_losses)
        tally.note("critic/value", values)
        return policy_losses + self.settings.value_weight * value_losses


def gae(rewards: Floats, values: Floats, gamma: float, gae_lambda: float) -> Floats:
    """Generalised advantage estimates for one episode's tokens. The value after the last token is 0."""
    next_values = np.append(values[1:], 0)
    surprises = rewards + gamma * next_values - values
    return discounted(surprises, gamma * gae_lambda)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Each token's squared error. A value gains nothing by moving more than `clip` from its old one."""
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)
