"""`tercet init`: a project to start from."""

import shlex
from importlib import resources
from pathlib import Path

from tercet.errors import TercetError

_FILES = ("config.yaml", "rewards.py", "train.jsonl", "test.jsonl")


def write_starter(directory: Path) -> None:
    if taken := [name for name in _FILES if (directory / name).exists()]:
        raise TercetError(f"{directory} already has {', '.join(taken)}. Nothing was written.")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            (directory / name).write_bytes((resources.files("tercet.cli") / "starter" / name).read_bytes())
    except OSError as error:
        raise TercetError(f"{directory} cannot be written: {error.strerror}.") from None
    config = shlex.quote(str(directory / "config.yaml"))
    print(f"Wrote {', '.join(_FILES)} in {directory}. Next:\n\n  tercet check {config}\n  tercet run {config}")
