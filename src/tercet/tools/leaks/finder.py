"""`tercet leaks`, and `tercet.check_memory_leaks`."""

import dataclasses
import json
import linecache
import logging
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

from tercet.cli.progress import printable
from tercet.config import load_config
from tercet.errors import TercetError, did_you_mean
from tercet.tools.leaks.growth import Suspect, find_suspects

__all__ = ["Suspect", "check_memory_leaks", "report_leaks", "show_progress"]

log = logging.getLogger(__name__)

REPEATS = {"env": 100, "reward": 200, "policy": 8}
MIN_REPEATS, MAX_REPEATS = 8, 1_000_000
_KINDS = {"python": "Python objects", "tensors": "live tensors", "cuda": "CUDA memory", "resident": "resident memory"}


def check_memory_leaks(
    config: str | os.PathLike[str],
    to_check: Iterable[str] | None = None,
    repeats: int | None = None,
    *,
    overrides: Sequence[str] = (),
) -> dict[str, list[Suspect]]:
    """Repeat each of a project's parts (env, reward, policy), and return for each what keeps growing, largest first.

    `config` is the path of a config file. It runs in this process, and not inside an event loop.
    """
    wanted = set(REPEATS if to_check is None else [to_check] if isinstance(to_check, str) else to_check)
    for name in wanted - REPEATS.keys():
        raise TercetError(
            f"There is no part '{name}'.{did_you_mean(str(name), REPEATS)} They are {', '.join(REPEATS)}."
        )
    if repeats is not None and not MIN_REPEATS <= repeats <= MAX_REPEATS:
        raise TercetError(f"`repeats` should be from {MIN_REPEATS} to {MAX_REPEATS:,}.")
    alone = ["rollout.engine=torch", "rollout.engines=1", "rollout.explorers=1"]
    settings = load_config(Path(config), [*overrides, *alone])
    from tercet.tools.leaks.parts import RepeatableCalls  # with torch

    found = {}
    with closing(RepeatableCalls(settings)) as parts:
        for name in (name for name in REPEATS if name in wanted):
            log.info("Repeating %s.", name)
            found[name] = find_suspects(getattr(parts, name), repeats or REPEATS[name])
    return found


def show_progress() -> None:
    """Tracing slows a part several times over, so with a real model this takes minutes."""
    if sys.stderr.isatty():
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)


def report_leaks(found: dict[str, list[Suspect]], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps({part: [dataclasses.asdict(each) for each in suspects] for part, suspects in found.items()}))
    for part, suspects in () if as_json else found.items():
        print(f"{part}: {'keeps growing' if suspects else 'no leak found'}")
        for each in suspects:
            source = linecache.getline(each.file or "", each.line or 0).strip()
            where = f" from {each.file}:{each.line}\n      {source}" if each.file else ", outside Python's view"
            print(printable(f"  {each.bytes_per_call:,.0f} bytes a call in {_KINDS[each.kind]}{where}"))
    sys.exit(any(found.values()))
