"""`tercet dump`: what the model was trained on."""

import json
import signal
from contextlib import closing
from pathlib import Path

from tercet import folders, wire
from tercet.config import load_config
from tercet_buffer import tables
from tercet_buffer.status import read_status
from tercet_buffer.store import Store


def dump_run(run_dir: Path) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # for `| head`
    with closing(Store.existing(run_dir)) as store, store.reading() as db:
        if not (trained := read_status(db).step):
            return
        from tercet.chat import Chat

        chat = Chat(load_config(run_dir / folders.RESOLVED_CONFIG), run_dir / folders.TOKENIZER)
        for step in range(1, trained + 1):
            for serial, _ in tables.batch_members(db, tables.TRAINER, step):
                group = wire.decode_group(tables.load_payload(db, serial))
                for experience in group.experiences:
                    fields = dict(vars(experience))
                    arrays = {name: fields.pop(name) for name in ("tokens", "mask", "logprobs")}
                    tokens, start = experience.tokens.tolist(), experience.prompt_length
                    line = {"step": step, "group": group.id, "task_id": group.task_id, "error": group.error, **fields}
                    line |= {
                        "prompt": chat.decode(tokens[:start], special=True),
                        "completion": chat.decode(tokens[start:]),
                    }
                    print(json.dumps(line | arrays, default=lambda array: array.tolist()))
