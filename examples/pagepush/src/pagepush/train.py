"""Write a model, tasks and a config, and hand them to `tercet run`."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml

from pagepush import files
from pagepush.clients import clients
from pagepush.language import Phrasebook
from pagepush.project import CONFIG, DESCRIPTION, RUN, START, Project, read_project

# A file in the project, so that the folder can be moved and the reward can be edited.
REWARD_FILE = """from pathlib import Path

from pagepush.reward import LoadTimeGain


def gain():
    return LoadTimeGain(Path(__file__).parent)
"""
ALGORITHMS: dict[str, dict[str, Any]] = {
    "grpo": {"name": "grpo"},
    # Gains are small numbers, so the value loss needs a large weight to teach the shared layers anything.
    "ppo": {"name": "ppo", "kl_penalty": 0, "gae_lambda": 1, "value_lr": 0.001, "value_weight": 100},
}
REPLIES_PER_STEP = 128
SAMPLES = {"grpo": 16, "ppo": 4}  # GRPO compares the replies to one client; PPO's value head needs many clients


def train(folder: Path, project: Project, overrides: Sequence[str]) -> NoReturn:
    """Start or resume training. This process becomes `tercet run`, so signals and the exit code are Tercet's."""
    if not (folder / DESCRIPTION).exists():
        _create(folder, project)
    elif changed := [key for key, value in read_project(folder) if value != getattr(project, key)]:
        raise files.PagepushError(f"{folder} was begun with other settings ({', '.join(changed)}). Take a new name.")
    if not (folder / CONFIG).exists():
        _fill(folder, project)
    os.execv(sys.executable, [sys.executable, "-m", "tercet", "run", str(folder.resolve() / CONFIG), *overrides])


def _create(folder: Path, project: Project) -> None:
    """Check that a new project can be trained, and write its description."""
    if folder.is_file():
        raise files.PagepushError(f"{folder} is a file. Give a NAME for the model's folder before --manifest.")
    if folder.exists() and any(folder.iterdir()):
        raise files.PagepushError(f"{folder} has other files in it. Take a new name.")
    if bare := [page.url for page in project.pages if not Phrasebook(page).choices]:
        raise files.PagepushError(f"{bare[0]} has nothing that a trainable group could push or preload.")
    if len({page.url for page in project.pages}) < len(project.pages):
        raise files.PagepushError("Two manifests are for the same URL.")
    files.write(project, folder / DESCRIPTION)


def _fill(folder: Path, project: Project) -> None:
    """Write the model, the tasks, the reward and the config."""
    print(f"Making a model in {folder / START}, and teaching it what a legal policy is (a minute or so).", flush=True)
    from pagepush import model  # slow, and a resumed run does without

    books = [Phrasebook(page) for page in project.pages]
    model.create(folder / START, books, project.seed)
    rows = [
        {"prompt": book.prompt(client), "page": number, "client": client.model_dump()}
        for number, book in enumerate(books)
        for client in clients(held_out=False)
    ]
    (folder / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text(REWARD_FILE)
    config = {
        "run_dir": RUN,
        "seed": project.seed,
        "steps": 600,
        "model": {"path": START, "dtype": "float32"},
        "tasks": {"path": "tasks.jsonl", "per_step": REPLIES_PER_STEP // SAMPLES[project.algorithm]},
        "rewards": [{"fn": "reward.py:gain"}],
        "rollout": {
            "samples": SAMPLES[project.algorithm],
            "max_sequences": REPLIES_PER_STEP,
            "max_new_tokens": max(len(book.choices) for book in books),
        },
        "algorithm": ALGORITHMS[project.algorithm],
        "optimizer": {"lr": 0.001, "decay": "linear", "warmup_steps": 10, "micro_batch_tokens": 8192},
        "sync": {"offset": 1},
        "checkpoint": {"every": 50},
        "monitor": {"mute": ["truncated"]},  # a reply is whole once it has a word for each resource
    }
    # Last, since it says that the rest is whole.
    (folder / CONFIG).write_text(yaml.safe_dump(config, sort_keys=False))
