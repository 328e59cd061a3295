"""`tercet dump`: what the model was trained on."""

import json
import signal
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from tercet.cli.export import run_config
from tercet.records import wire
from tercet.records.experience import TRAIN_TABLE, Experience, Group
from tercet_buffer.db.store import Store
from tercet_buffer.run import assignments
from tercet_buffer.run.status import read_status
from tercet_buffer.tables import stored

if TYPE_CHECKING:
    from tercet.chat.renderer import Chat


def dump_run(run_dir: Path) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # for `| head`
    config = run_config(run_dir)
    from tercet.chat.renderer import Chat

    chat = Chat.of_run(config)
    with closing(Store(config)) as store, store.reading() as db:
        if config.buffer.retention is not None:
            print("note: `buffer.retention` is set, so older experiences may have been deleted.", file=sys.stderr)
        for step in range(1, read_status(db).step + 1):
            if config.mode == "explore":
                serials = assignments.serials(db, assignments.in_batch(db, TRAIN_TABLE, step))
            else:
                serials = [serial for serial, _ in stored.batch_members(db, stored.TRAINER, step)]
            for payload in stored.load_payloads(db, serials, sys.maxsize):
                group = wire.decode_group(payload)
                for experience in group.experiences:
                    print(_as_line(chat, step, group, experience))


def _as_line(chat: "Chat", step: int, group: Group, experience: Experience) -> str:
    fields = dict(vars(experience))
    arrays = {name: fields.pop(name) for name in ("tokens", "mask", "logprobs")}
    tokens, start = experience.tokens.tolist(), experience.prompt_length
    line = {"step": step, "group": group.id, "task_id": group.task_id, "error": group.error, **fields}
    line["baseline"] = group.baseline
    line |= {"prompt": chat.decode(tokens[:start], special=True), "completion": chat.decode(tokens[start:])}
    return json.dumps(line | arrays, default=lambda array: array.tolist())
