"""A model's log-probabilities of the tokens that have a loss."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet.models import CausalLM
from tercet.models.attention import hidden_states
from tercet.models.backends.choice import TreeBackend
from tercet.models.backends.portable import PortableAttention
from tercet.models.logits import forward_at
from tercet.models.transfers import upload
from tercet.models.trees import positions_of
from tercet.records.experience import Experience
from tercet_trainer.parallel import ranks
from tercet_trainer.step.logits import LogProbs
from tercet_trainer.step.packing import MicroBatch, filler, inputs_of


class Scored(NamedTuple):
    """A micro-batch's tokens with a loss, each at its experience's temperature. All are [loss tokens]."""

    logprobs: Tensor
    entropies: Tensor
    values: Tensor | None

    def zero_loss(self) -> Tensor:
        """A loss that teaches nothing, but goes backward through every output, as each rank's must."""
        return 0 * (self.logprobs.sum() + (0 if self.values is None else self.values.sum()))


@dataclass(frozen=True)
class LogProbScorer:
    model: CausalLM
    fast: bool
    value_head: torch.nn.Module | None = None
    sharded: torch.nn.Module | None = None
    backend: TreeBackend = PortableAttention
    logprobs: LogProbs = field(default_factory=LogProbs)

    def __call__(self, batch: MicroBatch, entropy_gradient: bool = False) -> Scored:
        """Score a micro-batch. On the fast path, this never waits for the device."""
        work = partial(self._score, batch, entropy_gradient)
        return Scored(*(self.sharded(work) if self.sharded else work()))

    def computed_tokens(self, batch: MicroBatch) -> int:
        """How many tokens go through the model for a micro-batch."""
        return batch.size if self.fast else batch.keys

    def _score(self, batch: MicroBatch, entropy_gradient: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        score = self._fast if self.fast else self._plain
        logprobs, entropies, hidden = score(batch, entropy_gradient)
        return logprobs, entropies, self.value_head(hidden.float())[:, 0] if self.value_head else None

    def _fast(self, batch: MicroBatch, entropy_gradient: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Log-probabilities, entropies and hidden states, from one pass over the micro-batch's prefix tree."""
        model, device, tree = self.model, self.model.device, batch.tree
        targets, temperatures = _targets_of(batch.experiences, device)
        tokens, positions = upload(tree.tokens, device), upload(positions_of(tree.segments), device)
        hidden = hidden_states(model, tokens, positions, self.backend(tree.segments, device))
        hidden = hidden[upload(batch.predictors, device)]  # [loss tokens, hidden]
        head = model.get_output_embeddings()
        return *self.logprobs.from_hidden(head, hidden, targets, temperatures, entropy_gradient), hidden

    def _plain(self, batch: MicroBatch, entropy_gradient: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The same from the model's own forward pass over each sequence. Hidden states are only for a value head."""
        # Sharded weights are gathered for each pass, so every rank must make as many.
        spare = max(ranks.gather(len(batch.experiences))) - len(batch.experiences)
        experiences = batch.experiences + spare * filler().experiences
        scored = [self._plain_sequence(experience, entropy_gradient) for experience in experiences]
        logprobs, entropies, hidden = (torch.cat(parts)[: len(batch.predictors)] for parts in zip(*scored, strict=True))
        return logprobs, entropies, hidden

    def _plain_sequence(self, experience: Experience, entropy_gradient: bool) -> tuple[Tensor, Tensor, Tensor]:
        device = self.model.device
        predictors = upload(np.flatnonzero(experience.mask) - 1, device)
        ids = upload(inputs_of(experience)[None], device)
        logits, output = forward_at(
            self.model, predictors, input_ids=ids, use_cache=False, output_hidden_states=bool(self.value_head)
        )
        hidden = output.hidden_states[-1][0, predictors] if self.value_head else torch.empty(0)
        targets, temperatures = _targets_of([experience], device)
        return *self.logprobs.from_logits(logits.squeeze(0), targets, temperatures, entropy_gradient), hidden


def _targets_of(experiences: list[Experience], device: torch.device) -> tuple[Tensor, Tensor]:
    """The tokens that have a loss, and the temperature of each. Both are [loss tokens]."""
    tokens = [experience.tokens[experience.mask == 1] for experience in experiences]
    temperatures = np.repeat([experience.temperature for experience in experiences], [len(own) for own in tokens])
    return upload(np.concatenate(tokens), device), upload(temperatures, device, "f4")
