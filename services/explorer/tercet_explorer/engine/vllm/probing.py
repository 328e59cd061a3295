"""Prove that a server applies every part of an adapter, and find the names under which it does.

vLLM accepts an adapter whose names match none of its modules, and then samples as if it were not there. A young
adapter is too small to show that. So we load probes: adapters with the same names, in which one module has large
random weights and the others have zeros. A probe that leaves the log-probabilities alone has been ignored.
"""

import asyncio
import logging
import math
import re
import uuid
from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from tercet import scratch
from tercet.errors import TercetError
from tercet_explorer.engine.vllm.adapters import Adapter, Renaming, rename
from tercet_explorer.engine.vllm.api import HEALTH_TIMEOUT_S, Api, ServerError

log = logging.getLogger(__name__)

# The trainer may hold a multimodal checkpoint's language model alone while vLLM holds the wrapper, or the reverse.
_RENAMINGS: list[Renaming] = [
    {},
    {
        "model.language_model.": "language_model.model.",
        "model.": "language_model.model.",
        "lm_head.": "language_model.lm_head.",
    },
    {"model.language_model.": "model.", "language_model.": ""},
]
_PROMPT = list(range(2, 10))  # several tokens, or queries and keys would not matter
_STRENGTH = 4.0  # the scale of a probe's output, relative to its input
_LEAST_CHANGE = 1e-3  # in a log-probability
_LOGPROBS = 5
_NAMES_SHOWN = 4
_NUMBER = re.compile(r"\.\d+\.")
_LAYER = re.compile(r".*?\.\d+\.")
_FLAGS = (
    "A server of your own needs a --max-lora-rank of at least {rank}, --enable-mixed-moe-lora-format for experts, "
    "and from vLLM 0.35 on --enable-lora-embedding-modules for embed_tokens and lm_head."
)


class _RefusedError(Exception):
    """A healthy server would not load a probe."""


class Prover:
    """Probes one server, and remembers what it has proved. A server that is replaced gets a new one."""

    def __init__(self, api: Api, *, is_ours: bool) -> None:
        self._api, self._is_ours = api, is_ours
        self._proved: set[str] = set()
        self._renaming: Renaming = {}

    async def folder_for(self, adapter: Adapter, out: Path) -> Path:
        """A folder from which the server applies the whole adapter: its own, or a renamed copy in `out`.

        Raises if there is none. A module is probed once it has been trained: until then it changes nothing, as is
        true for ever of a vision tower's.
        """
        unproved = adapter.factors.keys() - self._proved
        newly_trained = await asyncio.to_thread(adapter.trained, unproved)
        if newly_trained:
            trained = await asyncio.to_thread(adapter.trained, adapter.factors)
            self._renaming = await self._find_renaming(adapter, trained)
            self._proved = set(trained)
        return await asyncio.to_thread(adapter.renamed, self._renaming, out)

    async def _find_renaming(self, adapter: Adapter, modules: Sequence[str]) -> Renaming:
        """The first renaming under which the server applies every probe. Raises if there is none."""
        probes = _choose_probes(modules)
        outcomes: list[list[str]] = []  # the ignored modules, for each renaming that could be loaded
        refusals: list[str] = []
        for renaming in _RENAMINGS:
            if renaming and all(rename(module, renaming) == module for module in modules):
                continue
            try:
                ignored = await self._ignored(adapter, probes, renaming)
            except _RefusedError as error:
                refusals.append(str(error))
                continue
            if not ignored:
                log.info("vLLM at %s applies the adapter%s", self._api.url, " once it is renamed" if renaming else "")
                return renaming
            outcomes.append(ignored)

        if not outcomes:
            problem = f"refuses the adapter: {refusals[0]}"
        else:
            ignored = min(outcomes, key=len)
            names = ", ".join(ignored[:_NAMES_SHOWN])
            if len(ignored) > _NAMES_SHOWN:
                names += " and others"
            problem = f"ignores the adapter's weights for {names}, so it would not sample from the trained model."
        advice = "Name only modules that vLLM can adapt in `model.lora.targets`, or set `rollout.engine: torch`."
        flags = "" if self._is_ours else " " + _FLAGS.format(rank=adapter.needs.rank)
        raise TercetError(f"vLLM at {self._api.url} {problem} {advice}{flags}")

    async def _ignored(self, adapter: Adapter, probes: list[list[str]], renaming: Renaming) -> list[str]:
        """A module from each of the probes that has no effect."""
        # A probe of zeros takes the same kernels as the others. Two of them show how much the server's answers vary.
        layer = _layer_of(probes[0][0])
        baseline = await self._answer(adapter, layer, (), renaming)
        again = await self._answer(adapter, layer, (), renaming)
        noise = math.dist(baseline, again)
        ignored = []
        for modules in probes:
            answer = await self._answer(adapter, _layer_of(modules[0]), modules, renaming)
            if math.dist(answer, baseline) <= max(_LEAST_CHANGE, 2 * noise):
                ignored.append(modules[0])
        return ignored

    async def _answer(self, adapter: Adapter, layer: str, strong: Collection[str], renaming: Renaming) -> list[float]:
        """The highest log-probabilities after a fixed prompt, under one probe."""
        tensors = await asyncio.to_thread(_probe_tensors, adapter, layer, strong)
        folder = await asyncio.to_thread(adapter.write, tensors, renaming, scratch.folder() / f"probe-{id(self)}")
        name = f"tercet-probe-{uuid.uuid4().hex}"
        try:
            await self._api.load_adapter(name, folder, fused_experts=adapter.needs.fused_experts)
        except ServerError as error:
            await self._api.call("/health", timeout_s=HEALTH_TIMEOUT_S)  # a server that died has not refused
            if error.status is None:
                raise
            raise _RefusedError(str(error)) from None
        logprobs = await self._api.likeliest(name, name, _PROMPT, temperature=1, seed=0)
        await self._api.unload_adapter(name)
        return logprobs[:_LOGPROBS]


def _choose_probes(modules: Sequence[str]) -> list[list[str]]:
    """For each kind of module, such as `mlp.up_proj`, a probe in the first layer that has it and one in the last.

    A probe is one module. Where experts are separate modules, it is that of every expert, since a token meets few.
    """
    by_kind: dict[str, dict[str, list[str]]] = {}
    for module in sorted(modules, key=_numbers_in):
        by_layer = by_kind.setdefault(_NUMBER.sub(".*.", module), {})
        by_layer.setdefault(_layer_of(module), []).append(module)
    probes = []
    for by_layer in by_kind.values():
        first, *later = by_layer.values()
        probes.append(first)
        if later:
            probes.append(later[-1])
    return probes


def _numbers_in(module: str) -> list[int]:
    return [int(part) for part in module.split(".") if part.isdigit()]


def _layer_of(module: str) -> str:
    """The name up to its first number, such as `model.layers.3.`. A module outside the layers stands alone."""
    match = _LAYER.match(module)
    return match[0] if match else module


def _probe_tensors(adapter: Adapter, layer: str, strong: Collection[str]) -> dict[str, torch.Tensor]:
    """Random weights for the `strong` modules, and zeros for the rest of the layer, which vLLM may fuse with them."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for module in adapter.factors:
        if _layer_of(module) != layer:
            continue
        for name, shape in adapter.shapes(module).items():  # A is [rank, inputs], and B is [outputs, rank]
            if module not in strong:
                tensors[name] = torch.zeros(shape)
                continue
            summed = 1 if name.endswith("lora_embedding_A") else shape[1]  # an embedding picks one column
            spread = math.sqrt(_STRENGTH / adapter.scale / summed)
            tensors[name] = torch.randn(shape, generator=generator) * spread
    return tensors
