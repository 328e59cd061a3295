"""What a table accepts from writers that have no assignment."""

import itertools
import math
from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from tercet.config import BufferOnlyConfig, Config
from tercet.config.base import MAX_TEMPERATURE, MIN_TEMPERATURE
from tercet.models.source import Limits, model_limits
from tercet.records import wire
from tercet.records.experience import EVAL_TABLE, TRAIN_TABLE, Group
from tercet.v1.episodes_pb2 import Completion
from tercet_buffer.tables import stored


class Admission:
    def __init__(self, config: Config | BufferOnlyConfig) -> None:
        self._limits = Limits()
        self._trained: Mapping[str, float] = {}
        self.assigned: tuple[str, ...] = ()  # the tables that only assignments fill
        self.unreadable: tuple[str, ...] = ()  # a client's read would count as a use, and retention goes by uses
        if isinstance(config, Config):
            self._limits = model_limits(config.model)
            self._trained = config.buffer.tables if config.mode == "train" else {TRAIN_TABLE: 1}
            self.assigned = (EVAL_TABLE,) if config.mode == "train" else (TRAIN_TABLE, EVAL_TABLE)
            self.unreadable = (EVAL_TABLE,) if config.mode == "explore" else self.assigned
        self._vocab_size = min(filter(None, (config.buffer.vocab_size, self._limits.vocab_size)), default=None)

    def decode(self, payload: bytes) -> Group:
        """Refuses whatever would stop the trainer, which could never get past a batch that held it."""
        group = wire.decode_group(payload, self._vocab_size)
        for experience in group.experiences if group.table in self._trained else ():
            if experience.temperature < MIN_TEMPERATURE:
                raise wire.MalformedError(f"training needs a sampling temperature of at least {MIN_TEMPERATURE}")
            if (context := self._limits.context) and len(experience.tokens) > context:
                raise wire.MalformedError(
                    f"{len(experience.tokens):,} tokens exceed the model's context of {context:,}"
                )
        return group

    def check_completion(self, completion: Completion) -> None:
        """Refuses whatever would stop a commit, or the trainer after it."""
        prompt, choices = completion.prompt_tokens, completion.choices
        for tokens in (prompt, *(choice.tokens for choice in choices)):
            if not tokens or min(tokens) < 0 or max(tokens) >= (self._vocab_size or math.inf):
                raise wire.MalformedError("a prompt or reply is empty, or has a token id outside the vocabulary")
        if not choices or len(prompt) + max(len(each.tokens) for each in choices) > (self._limits.context or math.inf):
            raise wire.MalformedError("a completion needs choices that fit in the model's context")
        if any(len(each.logprobs) != len(each.tokens) or not math.isfinite(sum(each.logprobs)) for each in choices):
            raise wire.MalformedError("each sampled token needs a finite log-probability")
        if completion.temperature and not MIN_TEMPERATURE <= completion.temperature <= MAX_TEMPERATURE:
            raise wire.MalformedError(f"the temperature should be 0, or from {MIN_TEMPERATURE} to {MAX_TEMPERATURE}")

    def check_unassigned(self, group: Group) -> None:
        if group.table in self.assigned:
            raise wire.MalformedError(f"the table '{group.table}' is filled by assignments, and has none '{group.id}'")

    def add(self, db: sa.Connection, decoded: Sequence[stored.Decoded]) -> list[bool]:
        """Returns whether each group is new."""
        known = stored.find_ids(db, [group for group, _ in decoded])
        are_new = []
        for group, _ in decoded:
            self.check_unassigned(group)
            are_new.append((group.table, group.id) not in known)
            known.add((group.table, group.id))
        stored.add_groups(db, list(itertools.compress(decoded, are_new)))
        return are_new
