"""Follow metrics.jsonl. The buffer rebuilds it when it starts, with the same lines, so an offset stays right."""

import json
from pathlib import Path
from typing import Any

from tercet import run_folder


def read_lines(run_dir: Path, offset: int = 0) -> tuple[list[dict[str, Any]], int]:
    """Read the whole lines from byte `offset` on. Returns them, and the offset to go on from."""
    try:
        with (run_dir / run_folder.METRICS).open("rb") as file:
            file.seek(offset)
            whole, newline, _ = file.read().rpartition(b"\n")
    except FileNotFoundError:
        return [], offset
    return [json.loads(line) for line in whole.splitlines()], offset + len(whole + newline)
