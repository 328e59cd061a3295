"""A run's experiences, for browsing. The ledger holds them as msgpack, so what can be filtered by is indexed here."""

import logging
import sqlite3
import threading
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import sqlalchemy as sa
from pydantic import BaseModel, Field

from tercet.config import Config
from tercet.errors import TercetError
from tercet.records import wire
from tercet.records.experience import EVAL_TABLE, TRAIN_TABLE, Experience, Group
from tercet_buffer.db import schema
from tercet_buffer.db.store import Store
from tercet_buffer.run import assignments, metrics
from tercet_buffer.tables import stored

log = logging.getLogger(__name__)

PAGE = 50
_PREVIEW_TOKENS = 60
_SHOWN_EXPERIENCES, _SHOWN_TOKENS = 64, 20_000  # of one group, and of one experience
_COLUMNS = ("serial", "place", "step", "task", "reward", "finish_reason", "length", "version")


class Filters(BaseModel):
    held_out: bool = False
    step: int | None = Field(None, ge=0, lt=1 << 31)
    task: str | None = None
    min_reward: float | None = Field(None, allow_inf_nan=False)
    max_reward: float | None = Field(None, allow_inf_nan=False)
    finish_reason: str | None = None
    page: int = Field(0, ge=0, lt=1 << 31)


_CONDITIONS = {
    "held_out": "held_out = :held_out",
    "step": "step = :step",
    "task": "task = :task",
    "min_reward": "reward >= :min_reward",
    "max_reward": "reward <= :max_reward",
    "finish_reason": "finish_reason = :finish_reason",
}


class ExperienceIndex:
    def __init__(self, config: Config, store: Store) -> None:
        self._config, self._store = config, store
        self._index = sqlite3.connect("", check_same_thread=False)  # in a temporary file, once it is large
        self._index.execute(f"CREATE TABLE experiences (held_out, {', '.join(_COLUMNS)})")
        self._index.execute("CREATE INDEX by_step ON experiences (held_out, step DESC)")
        self._index.execute("CREATE INDEX by_task ON experiences (task, held_out, step DESC)")
        self._lock, self._catching_up = threading.Lock(), threading.Lock()
        self._indexed = {metrics.ROLLOUT: -1, metrics.EVAL: -1}

    def catch_up(self) -> None:
        """Index the steps that are new. Others can search meanwhile."""
        if not self._catching_up.acquire(blocking=False):
            return
        try:
            with self._store.reading() as db:
                for source, step, serials in self._new_steps(db):
                    rows = [(source == metrics.EVAL, *row) for serial in serials for row in _rows(db, step, serial)]
                    with self._lock:
                        self._index.executemany(f"INSERT INTO experiences VALUES (?{', ?' * len(_COLUMNS)})", rows)
                    self._indexed[source] = step
        finally:
            self._catching_up.release()

    def search(self, filters: Filters) -> dict[str, Any]:
        """A page of experiences, newest first; and for one task, its mean reward at each step."""
        (indexing := threading.Thread(target=self.catch_up, daemon=True)).start()
        indexing.join(0.2)
        given = filters.model_dump(exclude_none=True)
        where = f"FROM experiences WHERE {' AND '.join(text for key, text in _CONDITIONS.items() if key in given)}"
        page = f"SELECT {', '.join(_COLUMNS)} {where} ORDER BY step DESC, rowid LIMIT {PAGE} OFFSET :page * {PAGE}"
        by_step = "SELECT step, avg(reward) FROM experiences WHERE task = ? AND held_out = ? GROUP BY step"
        with self._lock:
            (total,) = self._index.execute(f"SELECT count(*) {where}", given).fetchone()
            rows = [dict(zip(_COLUMNS, row, strict=True)) for row in self._index.execute(page, given)]
            history = self._index.execute(by_step, [filters.task, filters.held_out]).fetchall()
        with self._store.reading() as db:
            groups = {serial: _load(db, serial) for serial in {row["serial"] for row in rows}}
        for row in rows:
            experience = group.experiences[row["place"]] if (group := groups[row["serial"]]) else None
            row["preview"] = (
                self._text(experience.tokens[experience.prompt_length :][:_PREVIEW_TOKENS].tolist())
                if experience
                else ""
            )
        return {
            "total": total,
            "rows": rows,
            "history": history,
            "page_size": PAGE,
            "indexing": self._catching_up.locked(),
        }

    def group(self, serial: int) -> dict[str, Any]:
        with self._store.reading() as db:
            if not (group := _load(db, serial)):
                raise LookupError("That group has been deleted by `buffer.retention`.")
        shown = [self._in_full(each) for each in group.experiences[:_SHOWN_EXPERIENCES]]
        return {"task": str(group.task_id), "error": group.error, "count": len(group.experiences), "experiences": shown}

    def _in_full(self, experience: Experience) -> dict[str, Any]:
        tokens = experience.tokens[-_SHOWN_TOKENS:].tolist()
        logprobs = (
            [None] * len(tokens) if experience.logprobs is None else experience.logprobs[-_SHOWN_TOKENS:].tolist()
        )
        fields = {
            key: getattr(experience, key) for key in ("reward", "rewards", "finish_reason", "role", "episode", "info")
        }
        pieces = zip(self._pieces(tokens), experience.mask[-_SHOWN_TOKENS:].tolist(), logprobs, strict=True)
        return fields | {"tokens": list(pieces), "left_out": len(experience.tokens) - len(tokens)}

    def _pieces(self, tokens: list[int]) -> Iterator[str]:
        """Each token's text. A character that takes several goes to the last of them."""
        start = done = 0
        for end in range(1, len(tokens) + 1):
            text = self._text(tokens[start:end])
            if text.endswith("\ufffd") and end - done < 4 and end < len(tokens):
                yield ""
                continue
            yield text[len(self._text(tokens[start:done])) :]
            start, done = done, end

    def _text(self, tokens: list[int]) -> str:
        return (
            str(self._tokenizer.decode(tokens, skip_special_tokens=False))
            if self._tokenizer
            else "".join(f"<{each}>" for each in tokens)
        )

    @cached_property
    def _tokenizer(self) -> Any:
        from tercet.chat.renderer import Chat

        try:
            return Chat.of_run(self._config).tokenizer
        except TercetError as error:
            log.warning("Tokens are shown as ids. %s", error)
            return None

    def _new_steps(self, db: sa.Connection) -> Iterator[tuple[str, int, list[int]]]:
        for source, last in list(self._indexed.items()):
            steps = sa.select(schema.metrics.c.step).filter_by(source=source).where(schema.metrics.c.step > last)
            for step in db.scalars(steps.order_by(schema.metrics.c.step)).all():
                if source == metrics.ROLLOUT and self._config.trains:
                    yield source, step, [serial for serial, _ in stored.batch_members(db, stored.TRAINER, step)]
                else:
                    table = EVAL_TABLE if source == metrics.EVAL else TRAIN_TABLE
                    yield source, step, assignments.serials(db, assignments.in_batch(db, table, step))


def _load(db: sa.Connection, serial: int) -> Group | None:
    return next(map(wire.decode_group, stored.load_payloads(db, [serial], 0)), None)


def _rows(db: sa.Connection, step: int, serial: int) -> Iterator[tuple[object, ...]]:
    if group := _load(db, serial):
        task = "" if group.task_id is None else str(group.task_id)
        for place, each in enumerate(group.experiences):
            yield serial, place, step, task, each.reward, each.finish_reason, int(each.mask.sum()), each.version
