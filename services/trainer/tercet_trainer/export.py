"""A kept checkpoint or version as a Hugging Face folder."""

from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from tercet import folders
from tercet.chat import Chat
from tercet.config import Config
from tercet.models import lora
from tercet.models.loading import Model, load_model


def export(config: Config, snapshot: str, out: Path, *, merge: bool, dtype: torch.dtype) -> None:
    config = config.model_copy(update={"model": config.model.model_copy(update={"device": "cpu"})})
    folders.verify(source := config.run_dir / snapshot)
    model = (
        _from_checkpoint(config, source) if snapshot.startswith(folders.CHECKPOINTS) else _from_version(config, source)
    )
    if merge and config.model.lora:
        model = model.merge_and_unload()
    with folders.writing(out) as folder:
        model.to(dtype).save_pretrained(folder)
        Chat.of_run(config).tokenizer.save_pretrained(folder)


def _from_checkpoint(config: Config, source: Path) -> Model:
    model = load_model(config, config.model.path, torch.float32)
    whole = lora.add_adapter(model, config.model.lora) if config.model.lora else model
    trained = {f"model.{name}": each.detach() for name, each in model.named_parameters() if each.requires_grad}
    dcp.load(trained, checkpoint_id=source, no_dist=True)  # type: ignore[attr-defined]
    return whole


def _from_version(config: Config, source: Path) -> Model:
    if config.model.lora:
        return lora.load_adapter(load_model(config, config.model.path, torch.float32), source)
    return load_model(config, source, torch.float32)
