"""Read a LoRA adapter's folder, and write copies of it for vLLM."""

import json
import re
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from tercet.config import Config
from tercet.errors import TercetError, first_line

_SETTINGS, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."
# Such as base_model.model.model.layers.0.mlp.up_proj.lora_A.weight
_FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?:embedding_)?(?P<factor>[AB])(?:\.weight)?")
_EMBEDDINGS = {"embed_tokens", "lm_head"}

Renaming = Mapping[str, str]  # from a prefix of a module's name to its replacement


@dataclass(frozen=True)
class AdapterNeeds:
    """What a server must be started with to take an adapter."""

    rank: int
    fused_experts: bool = False
    targets: tuple[str, ...] = ()  # the last parts of its modules' names; empty where vLLM's default covers them

    @classmethod
    def of_config(cls, config: Config) -> Self | None:
        """What the config alone tells, before there is an adapter. None if it trains none."""
        return cls(config.model.lora.rank) if config.model.lora else None


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter in peft's format. Its tensors stay in its folder until they are needed."""

    folder: Path
    settings: dict[str, Any]
    factors: dict[str, list[str]]  # for each adapted module, the names of its tensors A and B

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the adapter's settings and the names of its tensors."""
        try:
            settings = json.loads((folder / _SETTINGS).read_bytes())
            with safe_open(folder / _WEIGHTS, "pt") as tensors:
                names = sorted(tensors.keys())
        except (OSError, ValueError, SafetensorError) as error:
            raise TercetError(f"The adapter in {folder} cannot be read: {first_line(error)}") from None
        factors: dict[str, list[str]] = {}
        for name in names:
            if match := _FACTOR.fullmatch(name):
                factors.setdefault(match["module"], []).append(name)
        return cls(folder, settings, factors)

    @property
    def needs(self) -> AdapterNeeds:
        # peft doubles the rank where two projections are fused, and says so in `rank_pattern`.
        ranks = [self.settings["r"], *(self.settings.get("rank_pattern") or {}).values()]
        # Fused experts have two adapters: `experts.base_layer` for gate and up, and `experts` for down.
        targets = {module.removesuffix(".base_layer").rpartition(".")[2] for module in self.factors}
        # From 0.35 on, vLLM leaves the embeddings out unless it is asked for them.
        named = tuple(sorted(targets)) if targets & _EMBEDDINGS else ()
        return AdapterNeeds(max(ranks), "experts" in targets, named)

    @property
    def scale(self) -> float:
        """What the product of a module's two tensors is multiplied by."""
        return float(self.settings["lora_alpha"] / self.settings["r"])

    def trained(self, modules: Collection[str]) -> list[str]:
        """Those of the modules that the adapter changes. One factor is zero until a gradient reaches it."""
        with safe_open(self.folder / _WEIGHTS, "pt") as tensors:

            def is_trained(module: str) -> bool:
                return all(tensors.get_tensor(name).any() for name in self.factors[module])

            return [module for module in modules if is_trained(module)]

    def shapes(self, module: str) -> dict[str, list[int]]:
        """The shapes of a module's two tensors, by name."""
        with safe_open(self.folder / _WEIGHTS, "pt") as tensors:
            return {name: tensors.get_slice(name).get_shape() for name in self.factors[module]}

    def renamed(self, renaming: Renaming, out: Path) -> Path:
        """A folder with this adapter under other names: its own if there are none, and else a copy in `out`."""
        if not renaming:
            return self.folder
        return self.write(load_file(self.folder / _WEIGHTS), renaming, out)

    def write(self, tensors: dict[str, torch.Tensor], renaming: Renaming, out: Path) -> Path:
        """Write an adapter with these settings and the given tensors, in place of whatever is at `out`."""
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        settings = dict(self.settings)
        for key in ("rank_pattern", "alpha_pattern"):
            settings[key] = {rename(pattern, renaming): value for pattern, value in (settings.get(key) or {}).items()}
        (out / _SETTINGS).write_text(json.dumps(settings))
        renamed = {
            _PEFT_PREFIX + rename(name.removeprefix(_PEFT_PREFIX), renaming): tensor for name, tensor in tensors.items()
        }
        save_file(renamed, out / _WEIGHTS)
        (out / _WEIGHTS).chmod(0o644)  # the server may run as another user
        return out


def rename(name: str, renaming: Renaming) -> str:
    """Replace the first of the prefixes that the name has."""
    for prefix, replacement in renaming.items():
        if name.startswith(prefix):
            return replacement + name.removeprefix(prefix)
    return name
