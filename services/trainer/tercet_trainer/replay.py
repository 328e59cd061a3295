"""Export a step whose weights are gone, by training up to it again."""

import gc
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from tercet.config import Config
from tercet.config.training import TrainerConfig
from tercet.records.experience import Batch
from tercet.v1.common_pb2 import Snapshot
from tercet_trainer.follower import Rank
from tercet_trainer.leader import Leader
from tercet_trainer.state.export import Target, export_version


def export_by_replay(
    config: Config,
    step: int,
    checkpoints: Sequence[Snapshot],
    forgotten_batches: int,
    read_batch: Callable[[int], Batch],
    target: Target,
) -> None:
    """Train again from the nearest checkpoint up to `step` in this process, and export that. The run is not changed."""
    if config.trainer.count > 1:  # one of the ranks' GPUs would be too small
        config = config.model_copy(update={"trainer": TrainerConfig()}).on_device("cpu")
    leader = Leader(config, Rank(config))
    leader.go_towards(step, checkpoints, forgotten_batches)
    while leader.step < step:
        leader.train(read_batch(leader.step + 1))
    target.folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".replay-", dir=target.folder.parent) as version:
        leader.write_weights(Path(version))
        del leader  # its memory is needed to load the version
        gc.collect()
        export_version(config, Path(version), target)
