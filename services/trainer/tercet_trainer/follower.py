"""What every rank has, and what all but the first do: their share of what the first one orders."""

import gc

import torch

from tercet.config import Config
from tercet.images.files import Files, attach
from tercet.models import memory
from tercet.models.loading import choose_device, share_threads
from tercet.records import wire
from tercet.records.experience import Batch, Group
from tercet_trainer.learner import Learner
from tercet_trainer.parallel import ranks
from tercet_trainer.policy import load_base
from tercet_trainer.state import checkpoints


class Rank:
    """One trainer process's learner and checkpoint writer.

    Making one waits for the other ranks, and loads the untrained model. Do that on the thread that will train.
    """

    def __init__(self, config: Config) -> None:
        self._config = ranks.join(config)
        share_threads(self._config, "trainer")
        self.writer = checkpoints.Writer()
        self.learner = self._untrained()

    def start_over(self) -> None:
        """Go back to the untrained model and a fresh optimiser."""
        del self.learner  # first, since there may not be room for two
        gc.collect()
        memory.release_cached(choose_device(self._config))
        self.learner = self._untrained()

    def make_room_for_sampling(self) -> None:
        """Give cached GPU memory back, if a sampler is about to use the same GPU."""
        if self._config.takes_turns_on_gpu:
            memory.release_cached(choose_device(self._config))

    def _untrained(self) -> Learner:
        torch.manual_seed(self._config.seed)
        return Learner(self._config, load_base(self._config))


def follow(config: Config) -> None:
    """Be a rank other than the first: carry out the `Leader`'s orders until the process ends."""
    rank = Rank(config)
    while True:
        match ranks.next_order():
            case ["step", number, groups, images, hyperparameters]:
                rank.learner.step(Batch(number, _decoded(groups, images), hyperparameters))
            case ["gap", group]:
                rank.learner.gap_to(wire.decode_group(group).experiences)
            case ["likelihoods", groups, images, of_reference]:
                rank.learner.log_likelihoods(_decoded(groups, images), of_reference=of_reference)
            case ["publish"]:
                rank.learner.policy.saved.contribute()
                rank.make_room_for_sampling()
            case ["save", step, folder, in_background]:  # the first rank learns how it went
                rank.writer.start(rank.learner.policy, step, config.run_dir / folder, in_background=in_background)
            case ["load", folder]:
                checkpoints.load(rank.learner.policy, config.run_dir / folder)
            case ["start over"]:
                rank.start_over()


def _decoded(payloads: list[bytes], images: Files) -> list[Group]:
    groups = [wire.decode_group(payload) for payload in payloads]
    attach(groups, images)
    return groups
