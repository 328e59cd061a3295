"""What a server may do, and the fixed rules that a learned policy has to beat."""

import random
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pagepush.manifest import Manifest

Kind = Literal["push", "preload"]
KINDS: tuple[Kind, ...] = ("push", "preload")
MAX_SOURCES = 3


class Action(NamedTuple):
    """When the response to `source` begins, push or preload `target`."""

    kind: Kind
    source: int
    target: int


Policy = Sequence[Action]


def actions_for(page: Manifest, target: int, kind: Kind) -> list[Action]:
    """Earliest source first. A source is trainable and comes before its target, and a push stays in its group."""
    sources = [source for source in page.ancestors(target) if page.group_of[source].trainable]
    group = page.group_of[target]
    if page.resources[target].type == "document":  # browsers take neither for a frame
        sources = []
    elif kind == "push":
        opener = min(each.id for each in group.resources)
        inside = {opener, *(source for source in sources if page.group_of[source] is group)}
        sources = sorted(inside - {target}) if group.trainable else []
    return [Action(kind, source, target) for source in sources[:MAX_SOURCES]]


def everything(page: Manifest, kind: Kind) -> Policy:
    """Each resource, as early as it can be."""
    return [action for each in page.resources for action in actions_for(page, each.id, kind)[:1]]


def at_random(page: Manifest, numbers: random.Random) -> Policy:
    """For each resource: nothing, a push or a preload, with equal chances where all are allowed."""
    policy = []
    for each in page.resources:
        allowed = [actions for kind in KINDS if (actions := actions_for(page, each.id, kind))]
        if actions := numbers.choice([[], *allowed]):
            policy.append(numbers.choice(actions))
    return policy
