"""A trained model against the fixed rules, in the simulator, for clients that training never saw."""

import random
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from pagepush.clients import clients
from pagepush.language import Phrasebook
from pagepush.manifest import Manifest
from pagepush.model import Advisor
from pagepush.policies import Policy, at_random, everything
from pagepush.simulator import Objective, gain, load_ms

RANDOM_DRAWS = 8


def evaluate(advisor: Advisor, pages: Sequence[Manifest], objective: Objective) -> dict[str, dict[str, float]]:
    """For each kind of policy: its mean load time and its mean gain."""
    numbers, results = random.Random(0), defaultdict[str, list[tuple[float, float]]](list)
    for book in map(Phrasebook, pages):
        for client in clients(held_out=True):
            rivals: dict[str, list[Policy]] = {
                "none": [()],
                "random": [at_random(book.page, numbers) for _ in range(RANDOM_DRAWS)],
                "push-everything": [everything(book.page, "push")],
                "preload-everything": [everything(book.page, "preload")],
                "learned": [advisor.policy(book, client)],
            }
            times = {
                name: fmean(load_ms(book.page, client, policy, objective) for policy in policies)
                for name, policies in rivals.items()
            }
            for name, time in times.items():
                results[name].append((time, gain(time, times["none"])))
    return {
        name: {"load_ms": fmean(time for time, _ in pairs), "gain": fmean(share for _, share in pairs)}
        for name, pairs in results.items()
    }
