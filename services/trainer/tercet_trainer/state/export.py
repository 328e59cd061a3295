"""A run's weights at some step as a Hugging Face folder: from a checkpoint or from a version."""

from dataclasses import dataclass
from pathlib import Path

import torch

from tercet import run_folder
from tercet.chat.renderer import Chat
from tercet.config import Config
from tercet.models import CausalLM, lora
from tercet.models.loading import load_model
from tercet.v1.common_pb2 import Snapshot
from tercet.weights import folders, unused
from tercet.weights.roads import Versions
from tercet_trainer.state.checkpoints import read_into


@dataclass(frozen=True)
class Target:
    """Where an export goes, and in what form."""

    folder: Path
    merge: bool  # under LoRA: the whole model with the adapter merged in, rather than the adapter
    dtype: torch.dtype


def export_snapshot(config: Config, snapshot: Snapshot, target: Target) -> None:
    """Export a recorded checkpoint or version. Raises VersionGoneError if its files are missing or damaged."""
    # It stays open until it is saved: a loaded model may still be reading its files.
    with Versions(config).open(snapshot) as source:
        if snapshot.folder.startswith(run_folder.CHECKPOINTS):
            _save(config, _from_checkpoint(config.on_device("cpu"), source), target)
        else:
            export_version(config, source, target)


def export_version(config: Config, source: Path, target: Target) -> None:
    """Export the version that is in a folder."""
    _save(config, _from_version(config.on_device("cpu"), source), target)


def _save(config: Config, model: CausalLM, target: Target) -> None:
    if target.merge and config.model.lora:
        model = lora.merge(model)
    with folders.writing(target.folder) as folder:
        if config.model.lora and not target.merge:
            lora.save(model.to(target.dtype), folder)
        else:
            model.to(target.dtype).save_pretrained(folder)
            unused.carry_over(config, folder)
        Chat.of_run(config).save(folder)


def _from_checkpoint(config: Config, source: Path) -> CausalLM:
    model = load_model(config, config.model.path, torch.float32)
    adapted = lora.adapt(config, model) if config.model.lora else model
    trained = {f"model.{name}": weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}
    read_into(trained, source)
    return adapted


def _from_version(config: Config, source: Path) -> CausalLM:
    if config.model.lora:
        return lora.load_adapter(load_model(config, config.model.path, torch.float32, for_adapter=source), source)
    return load_model(config, source, torch.float32)
