"""A run's experiences, for browsing. The ledger holds them as msgpack, so what can be filtered by is indexed here."""

import logging
import sqlite3
import threading
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from tercet.config import Config
from tercet.errors import TercetError
from tercet.records.experience import Experience, Group
from tercet_buffer.reports import LedgerReader

log = logging.getLogger(__name__)

PAGE = 50
_PREVIEW_TOKENS = 60
_SHOWN_EXPERIENCES = 64  # of one group
_SHOWN_TOKENS = 20_000  # of one experience
_INDEXING_PATIENCE_S = 0.2  # after this, a search answers from what has been indexed so far
_MAX_TOKENS_A_CHARACTER = 4


class Filters(BaseModel):
    held_out: bool = False
    step: int | None = Field(None, ge=0, lt=1 << 31)
    task: str | None = None
    min_reward: float | None = Field(None, allow_inf_nan=False)
    max_reward: float | None = Field(None, allow_inf_nan=False)
    finish_reason: str | None = None
    page: int = Field(0, ge=0, lt=1 << 31)


class _Entry(NamedTuple):
    """One experience in the index."""

    serial: int  # of its group
    place: int  # in its group
    step: int
    task: str
    reward: float | None
    finish_reason: str | None
    length: int
    version: int | None


_COLUMNS = ", ".join(_Entry._fields)
_INSERT = f"INSERT INTO experiences VALUES (?{', ?' * len(_Entry._fields)})"
_TASK_HISTORY = "SELECT step, avg(reward) FROM experiences WHERE task = ? AND held_out = ? GROUP BY step"
_CONDITIONS = {
    "held_out": "held_out = :held_out",
    "step": "step = :step",
    "task": "task = :task",
    "min_reward": "reward >= :min_reward",
    "max_reward": "reward <= :max_reward",
    "finish_reason": "finish_reason = :finish_reason",
}


class ExperienceIndex:
    def __init__(self, config: Config, ledger: LedgerReader) -> None:
        self._config, self._ledger = config, ledger
        self._index = sqlite3.connect("", check_same_thread=False)  # in a temporary file, once it is large
        self._index.execute(f"CREATE TABLE experiences (held_out, {_COLUMNS})")
        self._index.execute("CREATE INDEX by_step ON experiences (held_out, step DESC)")
        self._index.execute("CREATE INDEX by_task ON experiences (task, held_out, step DESC)")
        self._lock, self._catching_up = threading.Lock(), threading.Lock()
        self._last_step = {False: -1, True: -1}  # that is indexed, by whether its groups are held out

    def catch_up(self) -> None:
        """Index the steps that are new. Others can search meanwhile."""
        if not self._catching_up.acquire(blocking=False):
            return
        try:
            for held_out in (False, True):
                for step in self._ledger.closed_steps(after=self._last_step[held_out], held_out=held_out):
                    self._add_step(step, held_out)
        finally:
            self._catching_up.release()

    def search(self, filters: Filters) -> dict[str, Any]:
        """A page of experiences, newest first; and for one task, its mean reward at each step."""
        indexing = threading.Thread(target=self.catch_up, daemon=True)
        indexing.start()
        indexing.join(_INDEXING_PATIENCE_S)

        values = filters.model_dump(exclude_none=True)
        conditions = " AND ".join(condition for key, condition in _CONDITIONS.items() if key in values)
        matches = f"FROM experiences WHERE {conditions}"
        page = f"SELECT {_COLUMNS} {matches} ORDER BY step DESC, rowid LIMIT {PAGE} OFFSET :page * {PAGE}"
        with self._lock:
            (total,) = self._index.execute(f"SELECT count(*) {matches}", values).fetchone()
            entries = [_Entry(*row) for row in self._index.execute(page, values)]
            history = self._index.execute(_TASK_HISTORY, [filters.task, filters.held_out]).fetchall()

        groups = {serial: self._ledger.group(serial) for serial in {entry.serial for entry in entries}}
        rows = [entry._asdict() | {"preview": self._preview(groups[entry.serial], entry.place)} for entry in entries]
        return {
            "total": total,
            "rows": rows,
            "history": history,
            "page_size": PAGE,
            "indexing": self._catching_up.locked(),
        }

    def group(self, serial: int) -> dict[str, Any]:
        """A group with the text, mask and log-probability of each token."""
        group = self._ledger.group(serial)
        if not group:
            raise LookupError("That group has been deleted by `buffer.retention`.")
        shown = [self._in_full(experience) for experience in group.experiences[:_SHOWN_EXPERIENCES]]
        return {"task": str(group.task_id), "error": group.error, "count": len(group.experiences), "experiences": shown}

    def _add_step(self, step: int, held_out: bool) -> None:
        rows = []
        for serial, group in self._ledger.groups_of(step, held_out=held_out):
            rows += [(held_out, *entry) for entry in _entries(step, serial, group)]
        with self._lock:
            self._index.executemany(_INSERT, rows)
        self._last_step[held_out] = step

    def _preview(self, group: Group | None, place: int) -> str:
        if not group:
            return ""
        experience = group.experiences[place]
        reply = experience.tokens[experience.prompt_length :]
        return self._text(reply[:_PREVIEW_TOKENS].tolist())

    def _in_full(self, experience: Experience) -> dict[str, Any]:
        shown = slice(-_SHOWN_TOKENS, None)
        tokens, mask = experience.tokens[shown].tolist(), experience.mask[shown].tolist()
        logprobs = [None] * len(tokens) if experience.logprobs is None else experience.logprobs[shown].tolist()
        return {
            "reward": experience.reward,
            "rewards": experience.rewards,
            "finish_reason": experience.finish_reason,
            "role": experience.role,
            "episode": experience.episode,
            "info": experience.info,
            "tokens": list(zip(self._pieces(tokens), mask, logprobs, strict=True)),
            "left_out": len(experience.tokens) - len(tokens),
        }

    def _pieces(self, tokens: list[int]) -> Iterator[str]:
        """Each token's text. A character that takes several goes to the last of them."""
        # A token is decoded after the piece before it, since its text can depend on that.
        context_start = piece_start = 0
        for end in range(1, len(tokens) + 1):
            text = self._text(tokens[context_start:end])
            may_go_on = end - piece_start < _MAX_TOKENS_A_CHARACTER and end < len(tokens)
            if text.endswith("\ufffd") and may_go_on:
                yield ""
                continue
            context = self._text(tokens[context_start:piece_start])
            yield text[len(context) :]
            context_start, piece_start = piece_start, end

    def _text(self, tokens: list[int]) -> str:
        if not self._tokenizer:
            return "".join(f"<{token}>" for token in tokens)
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    @cached_property
    def _tokenizer(self) -> Any:
        from tercet.chat.renderer import Chat

        try:
            return Chat.of_run(self._config).tokenizer
        except TercetError as error:
            log.warning("Tokens are shown as ids. %s", error)
            return None


def _entries(step: int, serial: int, group: Group) -> Iterator[_Entry]:
    task = "" if group.task_id is None else str(group.task_id)
    for place, experience in enumerate(group.experiences):
        length = int(experience.mask.sum())
        yield _Entry(serial, place, step, task, experience.reward, experience.finish_reason, length, experience.version)
