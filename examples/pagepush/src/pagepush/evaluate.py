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
    rng = random.Random(0)
    times: defaultdict[str, list[float]] = defaultdict(list)  # by kind of policy, for each page and client
    for page in pages:
        book = Phrasebook(page)
        for client in clients(held_out=True):
            rivals: dict[str, list[Policy]] = {
                "none": [()],
                "random": [at_random(page, rng) for _ in range(RANDOM_DRAWS)],
                "push-everything": [everything(page, "push")],
                "preload-everything": [everything(page, "preload")],
                "learned": [advisor.policy(book, client)],
            }
            for name, policies in rivals.items():
                times[name].append(fmean(load_ms(page, client, policy, objective) for policy in policies))
    results = {}
    for name, own_times in times.items():
        gains = [gain(time, without) for time, without in zip(own_times, times["none"], strict=True)]
        results[name] = {"load_ms": fmean(own_times), "gain": fmean(gains)}
    return results
