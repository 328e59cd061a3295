"""`tercet leaks`, and `tercet.check_memory_leaks`."""

import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

from tercet.config import load_config
from tercet.errors import TercetError, did_you_mean
from tercet.tools.leaks.growth import Suspect, find_suspects

__all__ = ["Suspect", "check_memory_leaks"]

log = logging.getLogger(__name__)

REPEATS = {"env": 100, "reward": 200, "policy": 8}
MIN_REPEATS, MAX_REPEATS = 8, 1_000_000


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
    parts = _parts_to_check(to_check)
    if repeats is not None and not MIN_REPEATS <= repeats <= MAX_REPEATS:
        raise TercetError(f"`repeats` should be from {MIN_REPEATS} to {MAX_REPEATS:,}.")
    alone = ["rollout.engine=torch", "rollout.engines=1", "rollout.explorers=1"]
    settings = load_config(Path(config), [*overrides, *alone])
    from tercet.tools.leaks.calls import RepeatableCalls  # with torch

    suspects = {}
    with closing(RepeatableCalls(settings)) as calls:
        by_part = {"env": calls.env, "reward": calls.reward, "policy": calls.policy}
        for part in parts:
            log.info("Repeating %s.", part)
            suspects[part] = find_suspects(by_part[part], repeats or REPEATS[part])
    return suspects


def _parts_to_check(to_check: Iterable[str] | None) -> list[str]:
    if to_check is None:
        return list(REPEATS)
    wanted = [to_check] if isinstance(to_check, str) else list(to_check)
    for part in wanted:
        if part not in REPEATS:
            hint = did_you_mean(str(part), REPEATS)
            raise TercetError(f"There is no part '{part}'.{hint} They are {', '.join(REPEATS)}.")
    return [part for part in REPEATS if part in wanted]
