"""`tercet dump`: what the model was trained on."""

from collections.abc import Iterator
from typing import Any

from tercet.chat.renderer import Chat
from tercet.config import Config
from tercet.records.experience import Experience, Group
from tercet_buffer.reports import LedgerReader

_ARRAYS = ("tokens", "mask", "logprobs")


def trained_experiences(config: Config) -> Iterator[dict[str, Any]]:
    """Each experience of each trained step, with its text. In an explore-only run, each one that was collected."""
    chat = Chat.of_run(config)
    with LedgerReader(config) as ledger:
        for step in range(1, ledger.status().step + 1):
            for _, group in ledger.groups_of(step):
                for experience in group.experiences:
                    yield _as_record(chat, step, group, experience)


def _as_record(chat: Chat, step: int, group: Group, experience: Experience) -> dict[str, Any]:
    """The long arrays come last, so that a line can be read in a terminal."""
    fields = dict(vars(experience))
    arrays = {name: fields.pop(name) for name in _ARRAYS}
    del fields["images"], fields["routes"]
    tokens, start = experience.tokens.tolist(), experience.prompt_length
    return {
        "step": step,
        "group": group.id,
        "task_id": group.task_id,
        "error": group.error,
        **fields,
        "baseline": group.baseline,
        "prompt": chat.decode(tokens[:start], special=True),
        "completion": chat.read(tokens[start:]).content,
        **{name: None if array is None else array.tolist() for name, array in arrays.items()},
    }
