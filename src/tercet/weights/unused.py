"""Tensors of a checkpoint that transformers does not load, such as Qwen3.5's `mtp.*` for speculative decoding.

Other programs look for them, so `final/` and exports get a copy. They are never trained.
"""

import json
import logging
import re
from pathlib import Path

from safetensors import safe_open

from tercet.config import Config
from tercet.models import source

log = logging.getLogger(__name__)

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_TRAINED, _UNUSED = "model-trained.safetensors", "model-unused.safetensors"


def carry_over(config: Config, folder: Path) -> None:
    """Copy the unused tensors of `model.path` into a folder of the run's weights. An adapter's folder needs none."""
    if source.is_adapter(folder):
        return
    start = source.local_folder(config.model)
    original, saved = _file_of_each_tensor(start), _file_of_each_tensor(folder)
    if original.keys() <= saved.keys() or original.keys().isdisjoint(saved):  # nothing is left, or all is renamed
        return
    description = _description(start)
    if description.get("model_type") != _description(folder).get("model_type"):  # it was loaded without its tower
        return
    names = _ignored_by_class(config, folder, sorted(original.keys() - saved.keys()))
    if names and source.quantization_method(description):
        log.warning(
            "%d tensors of %s, such as %s, are quantized and not used by transformers, so they are not saved.",
            len(names),
            config.model.path,
            names[0],
        )
    elif names:
        _add_file(folder, {name: original[name] for name in names})


def _ignored_by_class(config: Config, folder: Path, names: list[str]) -> list[str]:
    """Those of these tensors that the model's class says it skips. The rest are tied to others, or renamed."""
    from tercet.models.classes import on_meta_device  # imports torch, which a launcher does without

    model = on_meta_device(str(folder), None, trust_remote_code=config.model.trust_remote_code)
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    own = model.state_dict().keys()
    return [name for name in names if name not in own and any(re.search(pattern, name) for pattern in patterns)]


def _add_file(folder: Path, wanted: dict[str, Path]) -> None:
    """Write tensors from other files into one more file of a folder, and list all its files in an index."""
    from safetensors.torch import save_file

    tensors = {}
    for name, file in wanted.items():
        with safe_open(file, "pt") as opened:
            tensors[name] = opened.get_tensor(name)
    save_file(tensors, folder / _UNUSED, metadata={"format": "pt"})
    if (folder / _SINGLE).exists():  # with a file of this name, readers would not look at the index
        (folder / _SINGLE).rename(folder / _TRAINED)
    files = _file_of_each_tensor(folder)
    index = {
        "metadata": {"total_size": sum(file.stat().st_size for file in set(files.values()))},
        "weight_map": {name: file.name for name, file in files.items()},
    }
    (folder / _INDEX).write_text(json.dumps(index, indent=1))


def _file_of_each_tensor(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for file in sorted(folder.glob("model*.safetensors")):
        with safe_open(file, "numpy") as opened:
            files |= dict.fromkeys(opened.keys(), file)
    return files


def _description(folder: Path) -> dict[str, object]:
    return dict(json.loads((folder / "config.json").read_bytes()))
