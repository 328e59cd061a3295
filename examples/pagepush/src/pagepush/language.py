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

SLOTS = 128  # the most resources of a page that the model decides on
END = "<end>"
_SIZES_KB = (2, 8, 32, 128, 512)
_DEPTHS = (1, 2, 3, 4)
_VERBS = ["skip", *(f"{kind}{rank}" for kind in KINDS for rank in range(1, MAX_SOURCES + 1))]

VOCABULARY = [
    END,
    *get_args(Type),
    *("pushable", "fold", "cached", "cold", "warm"),
    *(f"{size}kB" for size in _SIZES_KB),
    *(f"depth{depth}" for depth in _DEPTHS),
    *(f"{bandwidth}kbps" for bandwidth in BANDWIDTHS_KBPS),
    *(f"{latency}ms" for latency in LATENCIES_MS),
    *(f"{slowdown}x" for slowdown in CPU_SLOWDOWNS),
    *(f"#{slot}" for slot in range(SLOTS)),
    *(f"#{slot}:{verb}" for slot in range(SLOTS) for verb in _VERBS),
]


class Phrasebook:
    """Translates between one page's policies and the model's words.

    If the page has more resources than there are slots, those that the browser finds last get them.
    """

    def __init__(self, page: Manifest) -> None:
        self.page = page
        ids = [resource.id for resource in page.resources]
        candidates = [id for id in ids if any(actions_for(page, id, kind) for kind in KINDS)]
        deepest_first = sorted(candidates, key=lambda id: -len(page.ancestors(id)))
        self._targets = sorted(deepest_first[:SLOTS])
        # For each slot: its legal words, and the action that each stands for.
        self.choices = [_choices_for(page, slot, target) for slot, target in enumerate(self._targets)]

    def prompt(self, client: Client) -> str:
        """Describe the page's resources, and then the client."""
        words: list[str] = []
        for slot, target in enumerate(self._targets):
            resource = self.page.resources[target]
            depth = min(len(self.page.ancestors(target)), _DEPTHS[-1])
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
        """The words that stand for a policy."""
        chosen = set(policy)
        words = []
        for slot, choices in enumerate(self.choices):
            matching = [word for word, action in choices.items() if action in chosen]
            words.append(matching[0] if matching else f"#{slot}:skip")
        return " ".join(words)

    def policy(self, reply: str) -> Policy:
        """The policy that a reply stands for. It is always legal: a word that is no choice in its place is a skip."""
        actions = [choices.get(word) for choices, word in zip(self.choices, reply.split(), strict=False)]
        return [action for action in actions if action]


def _choices_for(page: Manifest, slot: int, target: int) -> dict[str, Action | None]:
    choices: dict[str, Action | None] = {f"#{slot}:skip": None}
    for kind in KINDS:
        for rank, action in enumerate(actions_for(page, target, kind), 1):
            choices[f"#{slot}:{kind}{rank}"] = action
    return choices


def _nearest(value: float, scale: Sequence[int]) -> int:
    """The mark of a scale that is nearest to a value, by ratio."""
    return min(scale, key=lambda mark: abs(math.log(max(value, 1e-9) / mark)))
