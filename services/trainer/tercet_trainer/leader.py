"""The first rank's hold on the weights. What it does with them, it also orders the other ranks to do."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

import torch

from tercet.config import Config
from tercet.errors import TercetError
from tercet.images.files import files_in
from tercet.records import wire
from tercet.records.experience import Batch, Experience, Group
from tercet.v1.common_pb2 import Snapshot
from tercet.weights import folders
from tercet.weights.names import Tensors
from tercet_trainer.follower import Rank
from tercet_trainer.parallel import ranks
from tercet_trainer.saved_weights import SavedWeights
from tercet_trainer.state import checkpoints

log = logging.getLogger(__name__)


class Leader:
    """Trains, saves and loads the weights on all ranks, from the first. `follower.follow` is the others' half.

    Its calls block, and must all come from one thread.
    """

    def __init__(self, config: Config, rank: Rank) -> None:
        self._config = config
        self._rank = rank
        self.step = 0  # the steps behind the weights in memory

    @property
    def weights(self) -> SavedWeights:
        return self._rank.learner.policy.saved

    @property
    def device(self) -> torch.device:
        return self._rank.learner.policy.device

    @property
    def checkpoint_size(self) -> int:
        """In bytes, over all ranks."""
        return checkpoints.size_of(self._rank.learner.policy)

    @property
    def held_s(self) -> float:
        """How long updates have waited for checkpoints, in all."""
        return self._rank.learner.policy.optimizer.held_s

    def train(self, batch: Batch) -> dict[str, float]:
        """Make one step, and return its metrics."""
        if ranks.count() > 1:
            groups = [wire.encode_group(group) for group in batch.groups]
            ranks.order("step", batch.number, groups, files_in(batch.groups), batch.hyperparameters)
        metrics = self._rank.learner.step(batch)
        self.step = batch.number
        return metrics

    def gap_to(self, experiences: Sequence[Experience]) -> float:
        """The mean distance of the experiences' log-probabilities from those under the weights in memory."""
        ranks.order("gap", wire.encode_group(Group(list(experiences), table="probe", id="probe")))
        return self._rank.learner.gap_to(experiences)

    def log_likelihoods(self, groups: Sequence[Group], *, of_reference: bool = False) -> list[float]:
        """Each experience's log-likelihood: under the weights in memory, or under those that the run began with."""
        if ranks.count() > 1:
            ranks.order("likelihoods", [wire.encode_group(group) for group in groups], files_in(groups), of_reference)
        return self._rank.learner.log_likelihoods(groups, of_reference=of_reference)

    def copy_weights(self, mapped: Tensors) -> None:
        """Gather the weights into the mapped files of a slot in shared memory."""
        ranks.order("publish")
        self.weights.copy_to(mapped)
        self._rank.make_room_for_sampling()

    def write_weights(self, folder: Path) -> None:
        """Gather the weights into a Hugging Face folder."""
        ranks.order("publish")
        self.weights.write(folder)
        self._rank.make_room_for_sampling()

    def start_checkpoint(self, folder: Path, *, in_background: bool) -> Future[None]:
        """Have every rank write its state into a folder within the run folder."""
        ranks.order("save", self.step, str(folder.relative_to(self._config.run_dir)), in_background)
        return self._rank.writer.start(self._rank.learner.policy, self.step, folder, in_background=in_background)

    def go_towards(self, step: int, recorded: Sequence[Snapshot], forgotten_batches: int) -> None:
        """Get as near to a step as is possible without training, and not past it.

        That is the newest whole checkpoint of those `recorded`, the weights in memory, or the untrained model.
        `forgotten_batches` is how many of the first batches are deleted, and so cannot be trained on again.
        """
        candidates = [checkpoint for checkpoint in recorded if checkpoint.step <= step]
        damage = None
        for checkpoint in sorted(candidates, key=lambda checkpoint: -checkpoint.step):
            if checkpoint.step <= self.step <= step:  # the weights in memory are at least as near
                return
            if damage:
                log.warning("%s. Resuming from the checkpoint before it.", damage)
            try:
                folders.verify(self._config.run_dir / checkpoint.folder)
            except folders.DamagedError as error:
                damage = error
                continue
            ranks.order("load", checkpoint.folder)
            self.step = checkpoints.load(self._rank.learner.policy, self._config.run_dir / checkpoint.folder)
            return
        if damage:
            raise TercetError(f"{damage}. No earlier checkpoint is kept, so the run cannot resume.")
        if self.step > step:
            ranks.order("start over")
            self._rank.start_over()
            self.step = 0
        if self.step < min(step, forgotten_batches):
            raise TercetError(
                f"Version {step} is gone. No checkpoint from before it is kept, and `buffer.retention` has deleted "
                "the first batches, so it cannot be rebuilt."
            )
