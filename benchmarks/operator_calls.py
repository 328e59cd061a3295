"""What would make a GPU slow, counted on a CPU: operator calls, and waits for the device.

The CUDA back end's code runs on a tiny model, with stand-ins for FlashAttention, the Triton kernel and the graph.
"""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import standins
from tercet.config import Config, load_config
from tercet.models.backends import choice
from tercet.models.loading import load_model
from tercet.records.experience import Batch, Experience, Group
from tercet_buffer.run.plans import hyperparameters
from tercet_explorer.engine.base import Request
from tercet_explorer.engine.torch import startup
from tercet_explorer.engine.torch.pooled import PooledDecoder
from tercet_explorer.engine.torch.scheduler import Scheduler, Weights
from tercet_trainer.follower import Rank
from tiny_project import write_project

SEQUENCES, SAMPLES = (8, 64, 512), 8


def count_update(config: Config, sequences: int) -> standins.Counts:
    """The gradient of one micro-batch."""
    numbers, groups = np.random.default_rng(0), []
    for prompt in numbers.integers(30, size=(sequences // SAMPLES, 12)):
        replies = [numbers.integers(30, size=5 + length) for length in range(SAMPLES)]
        groups.append(Group([Experience([*prompt, *reply], prompt_length=12, reward=len(reply)) for reply in replies]))
    learner = Rank(config).learner
    metrics: dict[str, float] = {}
    with standins.counting() as counts:
        list(learner.gradients(Batch(1, groups, hyperparameters(config)), metrics))
    assert metrics["actor/micro_batches"] == 1
    return counts


@torch.no_grad()
def count_pass(config: Config, sequences: int) -> standins.Counts:
    """One step of the scheduler, with the operators that its graph replays."""
    decoder = startup.make_decoder(config, load_model(config, config.model.path, torch.float32).requires_grad_(False))
    assert isinstance(decoder, PooledDecoder)
    decoder.runner.kernel = standins.kernel
    startup.try_graphs(decoder.runner, standins.record_on_cpu)
    scheduler = Scheduler()
    scheduler.use(Weights(0, decoder, ()))
    for seed in range(sequences // SAMPLES):
        scheduler.add(Request([seed % 30] * (1 + seed % 7), SAMPLES, 9, 1.0, seed))
    scheduler.step()
    with standins.counting() as counts:
        scheduler.step()
    assert decoder.runner.graphs
    return counts


def main() -> None:
    standins.install_flash()
    grows = False
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(choice, "has_flash", return_value=True):
        write_project(Path(folder))
        sizes = ["optimizer.micro_batch_tokens=100000", f"rollout.max_sequences={max(SEQUENCES)}"]
        config = load_config(Path(folder) / "config.yaml", sizes)
        for name, count in (("An update of one micro-batch", count_update), ("A replayed pass", count_pass)):
            results = [count(config, sequences) for sequences in SEQUENCES]
            for sequences, counts in zip(SEQUENCES, results, strict=True):
                print(f"{name}, {sequences} sequences: {counts.operators.total()} calls, {counts.waits} waits")
            grows |= results[-1] != results[0]
    sys.exit(grows)


if __name__ == "__main__":
    main()
