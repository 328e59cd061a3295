"""Every rank but the first: it talks to no service, and does its share of what the first one orders."""

import torch

from tercet import wire
from tercet.config import Config
from tercet.experience import Batch
from tercet.models.loading import share_threads
from tercet_trainer import checkpoints, ranks
from tercet_trainer.learner import Learner
from tercet_trainer.policy import load_base


def start_learner(config: Config) -> Learner:
    """On any rank, from the thread that will train."""
    config = ranks.join(config)
    share_threads(config, "trainer")
    torch.manual_seed(config.seed)
    return Learner(config, load_base(config))


def lead_step(learner: Learner, batch: Batch) -> dict[str, float]:
    if ranks.count() > 1:
        ranks.order("step", batch.number, [wire.encode_group(group) for group in batch.groups], batch.hyperparameters)
    return learner.step(batch)


def follow(config: Config) -> None:
    learner = start_learner(config)
    while True:
        match ranks.next_order():
            case ["step", number, groups, hyperparameters]:
                learner.step(Batch(number, [wire.decode_group(group) for group in groups], hyperparameters))
            case ["stage"]:
                learner.policy.stage()
            case ["save", step, folder]:
                checkpoints.save(learner.policy, step, config.run_dir / folder)
            case ["load", folder]:
                checkpoints.load(learner.policy, config.run_dir / folder)
