"""The words that the model reads and writes.

A prompt describes each resource and then the client:   #0 script 32kB depth1 pushable fold #1 ... 6000kbps 40ms 2x cold
A reply has one word for each resource, in order:       #0:push1 #1:skip #2:preload2
`preload2` is a preload from the second of the resource's possible sources.
"""

import math
from collections.abc import Sequence
from typing import get_args

from pagepush.clients import BANDWIDTHS_KBPS, CPU_SLOWDOWNS, LATENCIES_MS, Client
from pagepush.manifest import Manifest, Type
from pagepush.policies import KINDS, MAX_SOURCES, Action, Policy, actions_for

SLOTS, END = 128, "<end>"
_SIZES_KB, _DEPTHS = (2, 8, 32, 128, 512), (1, 2, 3, 4)
_VERBS = ["skip", *(f"{kind}{rank}" for kind in KINDS for rank in range(1, MAX_SOURCES + 1))]

VOCABULARY = [
    END,
    *get_args(Type),
    *("pushable", "fold", "cached", "cold", "warm"),
    *(f"{each}kB" for each in _SIZES_KB),
    *(f"depth{each}" for each in _DEPTHS),
    *(f"{each}kbps" for each in BANDWIDTHS_KBPS),
    *(f"{each}ms" for each in LATENCIES_MS),
    *(f"{each}x" for each in CPU_SLOWDOWNS),
    *(f"#{slot}" for slot in range(SLOTS)),
    *(f"#{slot}:{verb}" for slot in range(SLOTS) for verb in _VERBS),
]


class Phrasebook:
    """For one page. If it has more resources than there are slots, those that the browser finds last get them."""

    def __init__(self, page: Manifest) -> None:
        self.page = page
        candidates = [each.id for each in page.resources if any(actions_for(page, each.id, kind) for kind in KINDS)]
        self._targets = sorted(sorted(candidates, key=lambda id: -len(page.ancestors(id)))[:SLOTS])
        self.choices: list[dict[str, Action | None]] = [
            {f"#{slot}:skip": None}
            | {
                f"#{slot}:{kind}{rank}": action
                for kind in KINDS
                for rank, action in enumerate(actions_for(page, target, kind), 1)
            }
            for slot, target in enumerate(self._targets)
        ]

    def prompt(self, client: Client) -> str:
        words: list[str] = []
        for slot, target in enumerate(self._targets):
            resource, depth = self.page.resources[target], min(len(self.page.ancestors(target)), _DEPTHS[-1])
            words += [f"#{slot}", resource.type, f"{_nearest(resource.size / 1000, _SIZES_KB)}kB", f"depth{depth}"]
            flags = {
                "pushable": f"#{slot}:push1" in self.choices[slot],
                "fold": resource.above_fold,
                "cached": client.has_cached(resource),
            }
            words += [flag for flag, holds in flags.items() if holds]
        words += [
            f"{_nearest(client.bandwidth_kbps, BANDWIDTHS_KBPS)}kbps",
            f"{_nearest(client.latency_ms, LATENCIES_MS)}ms",
            f"{_nearest(client.cpu_slowdown, CPU_SLOWDOWNS)}x",
            "warm" if "cached" in words else "cold",
        ]
        return " ".join(words)

    def reply(self, policy: Policy) -> str:
        chosen = set(policy)
        return " ".join(max(slot, key=lambda word: slot[word] in chosen) for slot in self.choices)

    def policy(self, reply: str) -> Policy:
        """Always a legal one: a word that is not a choice in its place is a skip."""
        return [action for slot, word in zip(self.choices, reply.split(), strict=False) if (action := slot.get(word))]


def _nearest(value: float, scale: Sequence[int]) -> int:
    return min(scale, key=lambda mark: abs(math.log(max(value, 1e-9) / mark)))
