"""A run's weights at some step as a Hugging Face folder: from a checkpoint, from a version, or by replay."""

import gc
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from tercet import run_folder
from tercet.chat.renderer import Chat
from tercet.config import Config
from tercet.config.training import TrainerConfig
from tercet.models import CausalLM, lora
from tercet.models.loading import load_model
from tercet.records.experience import Batch
from tercet.v1.common_pb2 import Snapshot
from tercet.weights import folders
from tercet.weights.roads import Versions
from tercet_trainer.follower import Rank
from tercet_trainer.leader import Leader
from tercet_trainer.state.checkpoints import read_into


@dataclass(frozen=True)
class Target:
    folder: Path
    merge: bool
    dtype: torch.dtype


def export_snapshot(config: Config, snapshot: Snapshot, target: Target) -> None:
    """Raises VersionGoneError if its files are missing or damaged."""
    read = _from_checkpoint if snapshot.folder.startswith(run_folder.CHECKPOINTS) else _from_version
    with Versions(config).open(snapshot) as source:  # until it is saved: a loaded model may still be reading its files
        _save(config, read(config.on_device("cpu"), source), target)


def export_by_replay(
    config: Config,
    step: int,
    checkpoints: Sequence[Snapshot],
    forgotten_batches: int,
    read_batch: Callable[[int], Batch],
    target: Target,
) -> None:
    """Train again from the nearest checkpoint up to `step`, in this process. The run is not changed."""
    if config.trainer.count > 1:  # one of the ranks' GPUs would be too small
        config = config.model_copy(update={"trainer": TrainerConfig()}).on_device("cpu")
    leader = Leader(config, Rank(config))
    leader.go_towards(step, checkpoints, forgotten_batches)
    while leader.step < step:
        leader.train(read_batch(leader.step + 1))
    target.folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".replay-", dir=target.folder.parent) as version:
        leader.write_weights(Path(version))
        del leader
        gc.collect()
        _save(config, _from_version(config.on_device("cpu"), Path(version)), target)


def _save(config: Config, model: CausalLM, target: Target) -> None:
    if target.merge and config.model.lora:
        model = lora.merge(model)
    with folders.writing(target.folder) as folder:
        if config.model.lora and not target.merge:
            lora.save(model.to(target.dtype), folder)
        else:
            model.to(target.dtype).save_pretrained(folder)
        Chat.of_run(config).tokenizer.save_pretrained(folder)


def _from_checkpoint(config: Config, source: Path) -> CausalLM:
    model = load_model(config, config.model.path, torch.float32)
    whole = lora.adapt(config, model) if config.model.lora else model
    trained = {f"model.{name}": each.detach() for name, each in model.named_parameters() if each.requires_grad}
    read_into(trained, source)
    return whole


def _from_version(config: Config, source: Path) -> CausalLM:
    if config.model.lora:
        return lora.load_adapter(load_model(config, config.model.path, torch.float32), source)
    return load_model(config, source, torch.float32)
