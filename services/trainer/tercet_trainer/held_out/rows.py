"""Turn held-out rows into groups, in the way that the training rows of SFT and DPO are."""

import json
import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from tercet.chat import demonstrations
from tercet.chat.renderer import Chat
from tercet.config import Config
from tercet.config.data import Source
from tercet.data.row_images import row_of
from tercet.data.tasks import TaskReader
from tercet.errors import TercetError
from tercet.images import files, pictures
from tercet.models.source import model_limits
from tercet.records import wire
from tercet.records.experience import EVAL_TABLE, Group
from tercet.v1.buffer_pb2 import HeldOutRow

log = logging.getLogger(__name__)

_UNREADABLE = "bad_task"  # the reason for dropping a row in which no reply is found
_MAX_DETAIL = 1000


@dataclass
class HeldOutSet:
    """The rows of one source: a group for each, or else the reason why it was dropped."""

    source: Source
    groups: list[Group] = field(default_factory=list)
    drops: Counter[str] = field(default_factory=Counter)
    first_problems: dict[str, str] = field(default_factory=dict)  # by reason

    @property
    def has_replies(self) -> bool:
        return bool(self.groups or self.drops.keys() - {_UNREADABLE})

    def drop(self, row: HeldOutRow, reason: str, error: Exception) -> None:
        self.drops[reason] += 1
        self.first_problems.setdefault(reason, f"{row.location}: {str(error)[:_MAX_DETAIL]}")


def tokenize(config: Config, chat: Chat, rows: Iterable[HeldOutRow]) -> list[HeldOutSet]:
    """Tokenize the held-out rows, and warn of those that are dropped. This calls the user's `map`.

    If the loss is all that the run evaluates, it raises when no row is left. Beside sampled evaluations, rows may
    have only prompts and gold answers, so a set with no reply at all is left out.
    """
    try:
        readers = [TaskReader(config, source) for source in config.loss_sources]
    except TercetError as error:
        if not config.samples_held_out:
            raise
        log.warning("There is no held-out loss, since the trainer cannot load your code. %s", error)
        return []
    sets = _read(config, chat, readers, rows)
    if config.samples_held_out:
        sets = [held_out for held_out in sets if held_out.has_replies]
    elif not any(held_out.groups for held_out in sets):
        problems = "\n".join(sets[0].first_problems.values())
        raise TercetError(f"Every held-out row was dropped, so there is no loss to measure.\n{problems}")
    for held_out in sets:
        for reason, count in held_out.drops.items():
            total = len(held_out.groups) + held_out.drops.total()
            problem = held_out.first_problems[reason]
            log.warning("The held-out loss leaves out %d of %d rows (%s), such as %s", count, total, reason, problem)
    return sets


def _read(config: Config, chat: Chat, readers: list[TaskReader], rows: Iterable[HeldOutRow]) -> list[HeldOutSet]:
    limits = model_limits(config.model)
    sets = [HeldOutSet(reader.source) for reader in readers]
    for number, row in enumerate(rows):
        task = json.loads(row.task_json)
        reader, held_out = readers[task["set"]], sets[task["set"]]
        reason = _UNREADABLE
        try:
            images = {pictures.digest_of(data): data for data in row.images}
            demonstration = reader.demonstrations(row_of(task, images))
            reason = "bad_prompt"
            group = demonstrations.to_group(chat, limits.context, demonstration, reader.source.system)
            group.id, group.table = str(number), EVAL_TABLE
            reason = "malformed"  # the wire format refuses what would stop the trainer, such as an unknown token
            checked = wire.decode_group(wire.encode_group(group), limits.vocab_size)
            files.attach([checked], files.files_in([group]))
            held_out.groups.append(checked)
        except demonstrations.RowTooLongError as error:
            held_out.drop(row, "prompt_too_long", error)
        except Exception as error:  # a row that ended the trainer would end the next one too
            held_out.drop(row, reason, error)
    return sets
