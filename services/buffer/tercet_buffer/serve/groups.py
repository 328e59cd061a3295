"""From rewarded episodes to the groups that the trainer takes."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import sqlalchemy as sa

from tercet import wire
from tercet.experience import Experience
from tercet.v1.episodes_pb2 import Completion
from tercet_buffer.schema import choices, completions, episodes
from tercet_buffer.serve.completions import load

BASELINE_WINDOW = 256
_STD_FLOOR = 1e-4


def experiences_of(db: sa.Connection, episode: sa.Row[Any]) -> list[Experience]:
    query = sa.select(choices).join(completions).where(choices.c.episode == episode.serial)
    query = query.where(completions.c.untrainable.is_(None)).order_by(choices.c.completion, choices.c.position)
    joined = join_turns((load(db, row.completion), row.position) for row in db.execute(query).all())
    for turn, experience in enumerate(joined):
        experience.reward, experience.episode, experience.turn = episode.reward, episode.serial, turn
        experience.info["run_id"] = episode.run_id
    return joined


def join_turns(turns: Iterable[tuple[Completion, int]]) -> list[Experience]:
    """A turn whose prompt starts with all of an earlier turn's ids extends its experience. Any other starts a new one.

    Either way each sampled token has a loss exactly once, in the context that it was sampled in.
    """
    joined: list[Experience] = []
    for completion, position in turns:
        choice = completion.choices[position]
        experience = Experience(
            [*completion.prompt_tokens, *choice.tokens],
            prompt_length=len(completion.prompt_tokens),
            logprobs=list(choice.logprobs),
            version=completion.version,
            temperature=completion.temperature,
            finish_reason="length" if choice.finish_reason == "length" else "stop",
            info={"msg_ids": [completion.id if len(completion.choices) == 1 else f"{completion.id}:{position}"]},
        )
        if earlier := next((each for each in reversed(joined) if _continues(experience, each)), None):
            assert experience.logprobs is not None and earlier.version is not None
            length = len(earlier.tokens)
            experience.mask[:length], experience.logprobs[:length] = earlier.mask, earlier.logprobs
            experience.version = min(earlier.version, completion.version)
            experience.info["msg_ids"][:0] = earlier.info["msg_ids"]
            joined.remove(earlier)
        joined.append(experience)
    return joined


def _continues(later: Experience, earlier: Experience) -> bool:
    length = len(earlier.tokens)
    fits = later.temperature == earlier.temperature and length <= later.prompt_length
    return fits and np.array_equal(later.tokens[:length], earlier.tokens)


def fits(experiences: Sequence[Experience]) -> bool:
    """In one group on the wire."""
    size = sum(9 * len(each.tokens) + 100 * len(each.info["msg_ids"]) + 1200 for each in experiences)
    return len(experiences) <= wire.MAX_EXPERIENCES and size + 2000 <= wire.MAX_GROUP_BYTES


def split(task: Iterable[list[Experience]]) -> Iterator[list[Experience]]:
    """The episodes of a task as one group, or as several if they are too large for one."""
    group: list[Experience] = []
    for episode in task:
        if not fits(group + episode):
            yield group
            group = []
        group += episode
    if group:
        yield group


def recent_rewards(db: sa.Connection) -> dict[int, float]:
    """By episode. Those that are waiting count too, so that the first batch has something to compare with."""
    query = sa.select(episodes.c.serial, episodes.c.reward).where(episodes.c.state.in_(("waiting", "batched")))
    return {row[0]: row[1] for row in db.execute(query.order_by(episodes.c.serial.desc()).limit(BASELINE_WINDOW))}


def running_baseline(reward: float, others: Sequence[float]) -> tuple[float, float]:
    """The baseline and its scale. The spread includes the episode itself, which bounds an outlier's advantage."""
    if not others:
        return 0.0, 1.0
    if all(other == reward for other in others):
        return reward, 1.0  # exactly, whatever rounding would make of the mean
    return statistics.fmean(others), float(np.std([reward, *others], ddof=1)) + _STD_FLOOR
