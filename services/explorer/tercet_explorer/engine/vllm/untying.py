"""On a CPU, vLLM keeps a packed copy of the output layer, which a reload skips if it is tied to the embeddings."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file

from tercet.config import Config


def tied_weights(config: Config, folder: Path) -> dict[str, str]:
    """For each weight that the folder leaves out, the one that it equals."""
    trust = config.model.trust_remote_code
    settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    with torch.device("meta"):
        model: Any = transformers.AutoModelForCausalLM.from_config(settings, trust_remote_code=trust)
    return dict(model.all_tied_weights_keys)


def untie(folder: Path, tied: dict[str, str], out: Path) -> Path:
    """The same model, with an output layer of its own."""
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    copies: dict[str, torch.Tensor] = {}
    for file in folder.iterdir():
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as tensors:
                names = set(tensors.keys())
                copies |= {name: tensors.get_tensor(source) for name, source in tied.items() if source in names}
        if file.name not in ("config.json", "model.safetensors.index.json"):
            (out / file.name).symlink_to(file)
    save_file(copies, out / "untied.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(settings | {"tie_word_embeddings": False}))
    return out
