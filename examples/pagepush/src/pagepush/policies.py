"""What a server may do, and the fixed rules that a learned policy has to beat."""

import random
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pagepush.manifest import Manifest

ActionKind = Literal["push", "preload"]
KINDS: tuple[ActionKind, ...] = ("push", "preload")
MAX_SOURCES = 3


class Action(NamedTuple):
    """When the response to `source` begins, push or preload `target`."""

    kind: ActionKind
    source: int
    target: int


Policy = Sequence[Action]


def actions_for(page: Manifest, target: int, kind: ActionKind) -> list[Action]:
    """The legal ways to push or preload a target, earliest source first.

    A source is trainable and comes before its target, and a push stays in its group.
    """
    sources = [source for source in page.ancestors(target) if page.group_of[source].trainable]
    group = page.group_of[target]
    if page.resources[target].type == "document":  # browsers take neither for a frame
        sources = []
    elif kind == "push":
        opener = min(resource.id for resource in group.resources)  # its request opens the group's connection
        inside = {opener, *(source for source in sources if page.group_of[source] is group)}
        sources = sorted(inside - {target}) if group.trainable else []
    return [Action(kind, source, target) for source in sources[:MAX_SOURCES]]


def everything(page: Manifest, kind: ActionKind) -> Policy:
    """The rule that pushes, or preloads, every resource as early as it can."""
    policy = []
    for resource in page.resources:
        actions = actions_for(page, resource.id, kind)
        if actions:
            policy.append(actions[0])
    return policy


def at_random(page: Manifest, rng: random.Random) -> Policy:
    """A random policy. For each resource: nothing, a push or a preload, with equal chances where all are allowed."""
    policy = []
    for resource in page.resources:
        by_kind = [actions_for(page, resource.id, kind) for kind in KINDS]
        allowed = [actions for actions in by_kind if actions]
        drawn = rng.choice([[], *allowed])
        if drawn:
            policy.append(rng.choice(drawn))
    return policy
