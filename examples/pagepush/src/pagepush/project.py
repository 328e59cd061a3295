"""The folder that `pagepush train` makes. It is an ordinary Tercet project."""

from pathlib import Path
from typing import Literal

from pagepush import files
from pagepush.manifest import Manifest, Record
from pagepush.simulator import Objective

Algorithm = Literal["grpo", "ppo"]

DESCRIPTION = "pagepush.json"
CONFIG = "config.yaml"
START = "start"  # the model before reinforcement learning
RUN = "run"
MAX_BYTES = 256 << 20


class Project(Record):
    """What a model was begun with. A run can resume only with the same."""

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
    final = folder / RUN / "final"
    if not final.is_dir():
        raise files.PagepushError(f"{folder} has not finished training. Run `pagepush train` again to resume.")
    return final
