"""`tercet init`: a project to start from."""

from importlib import resources
from pathlib import Path

from tercet.errors import TercetError

STARTER_FILES = ("config.yaml", "rewards.py", "train.jsonl", "test.jsonl")


def write_starter(directory: Path) -> None:
    """Copy the starter project into a folder. It never overwrites a file."""
    taken = [name for name in STARTER_FILES if (directory / name).exists()]
    if taken:
        raise TercetError(f"{directory} already has {', '.join(taken)}. Nothing was written.")
    starter = resources.files("tercet.tools") / "starter"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name in STARTER_FILES:
            (directory / name).write_bytes((starter / name).read_bytes())
    except OSError as error:
        raise TercetError(f"{directory} cannot be written: {error.strerror}.") from None
