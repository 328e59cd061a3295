"""The folder that `pagepush train` makes. It is an ordinary Tercet project."""

from pathlib import Path
from typing import Literal

from pagepush import files
from pagepush.manifest import Manifest, Record
from pagepush.simulator import Objective

Algorithm = Literal["grpo", "ppo"]

DESCRIPTION, CONFIG, START, RUN = "pagepush.json", "config.yaml", "start", "run"
MAX_BYTES = 256 << 20


class Project(Record):
    format: Literal[1]  # also stands for the model's vocabulary
    algorithm: Algorithm
    objective: Objective
    seed: int
    pages: tuple[Manifest, ...]


def read_project(folder: Path) -> Project:
    if not (folder / DESCRIPTION).is_file():
        raise files.PagepushError(f"{folder} has no {DESCRIPTION}. Give the NAME that `pagepush train` was given.")
    return files.read(Project, folder / DESCRIPTION, MAX_BYTES)


def trained_model(folder: Path) -> Path:
    if not (final := folder / RUN / "final").is_dir():
        raise files.PagepushError(f"{folder} has not finished training. Run `pagepush train` again to resume.")
    return final
