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
    """Whether each scored episode of a group has passed, by its reward before any filter or shaping."""
    rewards = {}
    for episode, experience in zip(group.episodes(), group.experiences, strict=True):
        rewards[episode] = experience.rewards.get(UNSHAPED, experience.reward)
    return [reward >= pass_reward for reward in rewards.values() if reward is not None]


def record(db: sa.Connection, task_index: int, step: int, slot: int, passed: list[bool]) -> None:
    """Record how the episodes of one assignment did."""
    if not passed:
        return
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
    """Choose the task whose pass rate is nearest the target, by one draw from what is known of each candidate.

    The candidates are `first` and a few from `another`, without those that are `taken` if that leaves any.
    An untried task could have any rate, so it often wins. Only steps up to `version` count: they are all closed.
    """
    others = [another() for _ in range(CANDIDATES - 1)]
    candidates = list(dict.fromkeys([first, *others]))
    free = [index for index in candidates if index not in taken]

    def distance(index: int) -> float:
        passed, failed = _record_of(db, index, version)
        return abs(numbers.betavariate(1 + passed, 1 + failed) - target)

    return min(free or candidates, key=distance)


def _record_of(db: sa.Connection, task_index: int, last_step: int) -> tuple[int, int]:
    """How many episodes passed, and how many failed, in a task's latest groups."""
    query = outcomes.select().filter_by(task_index=task_index).where(outcomes.c.step <= last_step)
    query = query.order_by(outcomes.c.step.desc(), outcomes.c.slot.desc()).limit(_REMEMBERED_GROUPS)
    rows = db.execute(query).all()
    passed = sum(row.passed for row in rows)
    return passed, sum(row.tried for row in rows) - passed
