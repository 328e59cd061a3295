"""`tercet trainer` or `tercet explorer`, unchanged, but noting when each part of a handover ends."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tercet.cli.main import main
from tercet.weights.names import Receiver
from tercet_explorer.engine.torch.engine import TorchEngine
from tercet_explorer.engine.torch.scheduler import Scheduler
from tercet_trainer.leader import Leader
from tercet_trainer.state.publishing import Publisher

MARKS = "marks.jsonl"


def note(mark: str) -> None:
    """The monotonic clock is the same in every process."""
    now = time.monotonic()
    with (Path(os.environ["TERCET_SCRATCH"]) / MARKS).open("a") as file:
        file.write(json.dumps([now, mark]) + "\n")


def watch(owner: type, method: str, *, before: str = "", after: str = "") -> None:
    original: Callable[..., Any] = getattr(owner, method)

    def watched(*arguments: Any, **options: Any) -> Any:
        if before:
            note(before)
        result = original(*arguments, **options)
        if after:
            note(after)
        return result

    setattr(owner, method, watched)


if __name__ == "__main__":
    watch(Leader, "train", after="updated")
    watch(Publisher, "stage", after="copied into shared memory")
    watch(Receiver, "fill", before="recorded, announced and claimed", after="copied into the engine")
    watch(TorchEngine, "_replace_weights", after="laid out for the CPU's matrix products")
    # Replies have one token, so the scheduler's first pass is the one that draws it.
    watch(Scheduler, "step", before="asked for by a worker", after="first token")
    main()
