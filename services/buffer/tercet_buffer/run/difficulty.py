"""Choose tasks by how often the model has passed them."""

import random
from collections.abc import Callable, Collection

import sqlalchemy as sa

from tercet.records.experience import Group
from tercet.rewards.scoring import UNSHAPED
from tercet_buffer.db.schema import outcomes

CANDIDATES = 8
_REMEMBERED_GROUPS = 3  # the model changes


def passes(group: Group, pass_reward: float) -> list[bool]:
    """For each scored episode, by its reward before any filter or shaping."""
    pairs = zip(group.episodes(), group.experiences, strict=True)
    rewards = {episode: each.rewards.get(UNSHAPED, each.reward) for episode, each in pairs}
    return [reward >= pass_reward for reward in rewards.values() if reward is not None]


def record(db: sa.Connection, task_index: int, step: int, slot: int, passed: list[bool]) -> None:
    if passed:
        key = {"task_index": task_index, "step": step, "slot": slot}
        db.execute(outcomes.delete().filter_by(**key))  # a run that was made shorter may sample the step again
        db.execute(outcomes.insert(), key | {"passed": sum(passed), "tried": len(passed)})


def choose(
    db: sa.Connection,
    first: int,
    another: Callable[[], int],
    taken: Collection[int],
    target: float,
    version: int,
    numbers: random.Random,
) -> int:
    """Of a few candidates, the one whose pass rate is nearest the target, by one draw from what is known of each.

    An untried task could have any rate, so it often wins. Only steps up to `version` count: they are all closed.
    """
    candidates = list(dict.fromkeys([first, *(another() for _ in range(CANDIDATES - 1))]))

    def distance(index: int) -> float:
        latest = outcomes.select().filter_by(task_index=index).where(outcomes.c.step <= version)
        rows = db.execute(
            latest.order_by(outcomes.c.step.desc(), outcomes.c.slot.desc()).limit(_REMEMBERED_GROUPS)
        ).all()
        passed, tried = sum(row.passed for row in rows), sum(row.tried for row in rows)
        return abs(numbers.betavariate(1 + passed, 1 + tried - passed) - target)

    return min([index for index in candidates if index not in taken] or candidates, key=distance)
