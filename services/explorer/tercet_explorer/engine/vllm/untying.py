"""Give a model an output layer of its own, for vLLM on a CPU.

There vLLM keeps a packed copy of that layer, which a reload skips if it is tied to the embeddings.
"""

import json
import shutil
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from tercet.config import Config
from tercet.errors import TercetError
from tercet.models.classes import on_meta_device


def tied_weights(config: Config, folder: Path) -> dict[str, str]:
    """For each weight that the folder leaves out, the one that it equals."""
    model = on_meta_device(str(folder), None, trust_remote_code=config.model.trust_remote_code)
    return dict(model.all_tied_weights_keys)


def untie(folder: Path, tied: dict[str, str], out: Path) -> Path:
    """Make a folder at `out` with links to a model's files, and a copy of each of its tied weights."""
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    copies: dict[str, torch.Tensor] = {}
    for file in folder.iterdir():
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as tensors:
                for name, source in tied.items():
                    if saved := _saved_name(source, tensors.keys()):
                        copies[name] = tensors.get_tensor(saved)
        if file.name not in ("config.json", "model.safetensors.index.json"):
            (out / file.name).symlink_to(file)
    if missing := [source for name, source in tied.items() if name not in copies]:
        raise TercetError(f"{folder} has no weight {missing[0]}, from which vLLM on a CPU needs an untied copy.")
    save_file(copies, out / "untied.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    settings["tie_word_embeddings"] = False
    if "text_config" in settings:
        settings["text_config"]["tie_word_embeddings"] = False
    (out / "config.json").write_text(json.dumps(settings))
    return out


def _saved_name(parameter: str, saved: list[str]) -> str | None:
    """The name under which a parameter was saved. In a multimodal checkpoint it has another prefix."""
    if parameter in saved:
        return parameter
    ending = "." + ".".join(parameter.split(".")[-2:])  # such as .embed_tokens.weight
    return next((name for name in saved if name.endswith(ending) and "language_model." in name), None)
