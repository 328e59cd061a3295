"""A kept checkpoint or version as a Hugging Face folder."""

from pathlib import Path

import torch

from tercet import folders
from tercet.chat import Chat
from tercet.config import Config
from tercet.models import lora
from tercet.models.loading import Model, load_model
from tercet.v1.common_pb2 import Snapshot
from tercet.versions import Versions
from tercet_trainer.checkpoints import read_into


def export(config: Config, snapshot: Snapshot, out: Path, *, merge: bool, dtype: torch.dtype) -> None:
    read = _from_checkpoint if snapshot.folder.startswith(folders.CHECKPOINTS) else _from_version
    model = read(config.on_device("cpu"), Versions(config.run_dir).whole(snapshot))
    if merge and config.model.lora:
        model = model.merge_and_unload()
    with folders.writing(out) as folder:
        model.to(dtype).save_pretrained(folder)
        Chat.of_run(config).tokenizer.save_pretrained(folder)


def _from_checkpoint(config: Config, source: Path) -> Model:
    model = load_model(config, config.model.path, torch.float32)
    whole = lora.add_adapter(model, config.model.lora) if config.model.lora else model
    trained = {f"model.{name}": each.detach() for name, each in model.named_parameters() if each.requires_grad}
    read_into(trained, source)
    return whole


def _from_version(config: Config, source: Path) -> Model:
    if config.model.lora:
        return lora.load_adapter(load_model(config, config.model.path, torch.float32), source)
    return load_model(config, source, torch.float32)
