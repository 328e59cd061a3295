"""Turn the rows of SFT and DPO into groups, in place of an explorer and its workers.

Importing this module loads transformers, so only a run with such rows does.
"""

import json
from collections.abc import Sequence

from tercet import run_folder
from tercet.chat import demonstrations
from tercet.chat.renderer import Chat
from tercet.config import Config
from tercet.data.row_images import row_of
from tercet.data.tasks import TaskReader
from tercet.errors import TercetError
from tercet.images.files import Files
from tercet.models.source import model_limits
from tercet.net.service import SerialThread
from tercet.net.streams import Fields, Setback
from tercet.records import wire
from tercet.v1.buffer_pb2 import Assignment
from tercet_buffer.calls import Calls
from tercet_buffer.db import images
from tercet_buffer.run.ledger import Ledger

_ROWS_AT_A_TIME = 64
_POLL_S = 1.0
_MAX_DETAIL = 1000


async def tokenize_rows(config: Config, calls: Calls, ledger: Ledger) -> None:
    """Claim rows, tokenize them off the ledger's thread, and hand them in. Returns only after failing the run."""
    thread = SerialThread("tokenizer")
    tokenizer: RowTokenizer | None = None
    while True:
        rows = await calls.retry(lambda: ledger.claim_rows(_ROWS_AT_A_TIME) or None, _POLL_S)
        if not rows:
            continue
        if tokenizer is None:  # only now is it certain that the trainer has saved this run's tokenizer
            try:
                tokenizer = await thread(RowTokenizer, config)
            except TercetError as error:
                await calls.run(ledger.fail, str(error))
                return
        files = await calls.read(images.load_all, _images_named_by(rows))
        await calls.run(ledger.receive, await thread(tokenizer.outcomes, rows, files))


def _images_named_by(rows: Sequence[Assignment]) -> set[str]:
    tasks = (json.loads(row.task_json) for row in rows if '"images"' in row.task_json)
    return {digest for task in tasks for digest in task.get("images", ())}


class RowTokenizer:
    """Gives for each row the entry that a worker would put on the experience stream."""

    def __init__(self, config: Config) -> None:
        assert config.tokenizes_in_buffer, "no code of the user's may run in the buffer"
        self._readers = [TaskReader(config, source) for source in config.train_sources]
        self._chat = Chat(config, config.run_dir / run_folder.TOKENIZER)
        self._context = model_limits(config.model).context

    def outcomes(self, rows: Sequence[Assignment], files: Files | None = None) -> dict[bytes, Fields]:
        """By an id, which names the entry if it goes to the dead letters. `files` are the rows' images."""
        return {
            f"row-{row.id}".encode(): self._outcome(row, files or {}) | {b"lease": row.lease.encode()} for row in rows
        }

    def _outcome(self, assignment: Assignment, files: Files) -> Fields:
        task = json.loads(assignment.task_json)
        reader = self._readers[task["set"]]
        reason = "bad_task"
        try:
            row = reader.demonstrations(row_of(task, files))
            reason = "bad_prompt"
            group = demonstrations.to_group(self._chat, self._context, row, reader.source.system)
            group.id, group.task_id = assignment.id, task["id"]
            payload = wire.encode_group(group)
        except demonstrations.RowTooLongError as error:
            return _refusal(assignment, "prompt_too_long", str(error))
        except Exception as error:  # a row that ended the buffer would end the next one too
            return _refusal(assignment, reason, str(error))
        if len(payload) > wire.MAX_GROUP_BYTES:
            return _refusal(assignment, "too_large", f"the group has {len(payload):,} bytes")
        return {b"group": payload}


def _refusal(assignment: Assignment, reason: str, detail: str) -> Fields:
    # It may quote the row, and so hold what is not valid UTF-8.
    storable = detail[:_MAX_DETAIL].encode(errors="replace").decode()
    return Setback(assignment.lease, "refused", reason, storable).fields()
