"""A model's log-probabilities of the tokens that have a loss."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet.models.attention import hidden_states
from tercet.models.backends.choice import TreeBackend
from tercet.models.backends.portable import PortableAttention
from tercet.models.loading import Model
from tercet.models.transfers import upload
from tercet.models.trees import positions_of
from tercet_trainer import ranks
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
class Scorer:
    model: Model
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
        return batch.size if self.fast else sum(len(places) for places in batch.tree.places)

    def _score(self, batch: MicroBatch, entropy_gradient: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        model, experiences = self.model, batch.experiences
        device = model.device
        targets = upload(np.concatenate([member.tokens[member.mask == 1] for member in experiences]), device)
        temperatures = upload(np.repeat([member.temperature for member in experiences], batch.lengths), device, "f4")
        if self.fast:
            tree = batch.tree
            tokens, positions = upload(tree.tokens, device), upload(positions_of(tree.segments), device)
            hidden = hidden_states(model, tokens, positions, self.backend(tree.segments, device))
            hidden = hidden[upload(batch.predictors, device)]  # [loss tokens, hidden]
            head = model.get_output_embeddings()
            logprobs, entropies = self.logprobs.from_hidden(head, hidden, targets, temperatures, entropy_gradient)
        else:
            logits, hidden = self._plain(batch)
            logprobs, entropies = self.logprobs.from_logits(logits, targets, temperatures, entropy_gradient)
        return logprobs, entropies, self.value_head(hidden.float())[:, 0] if self.value_head else None

    def _plain(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Logits and, for a value head, hidden states, from the model's own forward pass over each whole sequence."""
        logits, hidden = [], []
        # Sharded weights are gathered for each pass, so every rank must make as many.
        spare = max(ranks.gather(len(batch.experiences))) - len(batch.experiences)
        for experience in batch.experiences + spare * filler().experiences:
            predictors = upload(np.flatnonzero(experience.mask) - 1, self.model.device)
            ids = upload(inputs_of(experience)[None], self.model.device)
            output = self.model(input_ids=ids, use_cache=False, output_hidden_states=bool(self.value_head))
            logits.append(output.logits[0, predictors])
            hidden.append(output.hidden_states[-1][0, predictors] if self.value_head else torch.empty(0))
        used = len(batch.predictors)
        return torch.cat(logits)[:used], torch.cat(hidden)[:used]
