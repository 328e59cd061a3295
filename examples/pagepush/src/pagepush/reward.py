"""The only code of this package that Tercet runs. It loads no torch, so workers stay small."""

from pathlib import Path
from typing import Any

from pagepush.clients import Client
from pagepush.language import Phrasebook
from pagepush.project import read_project
from pagepush.simulator import gain, load_ms


class LoadTimeGain:
    """The reward: the share of the simulated load time that a reply's policy saves."""

    def __init__(self, folder: Path) -> None:
        project = read_project(folder)
        self._books = [Phrasebook(page) for page in project.pages]
        self._objective = project.objective

    def __call__(self, completions: list[str], row: dict[str, Any], **_: Any) -> list[float]:
        book = self._books[row["page"]]
        client = Client(**row["client"])
        without = load_ms(book.page, client, (), self._objective)
        times = {reply: load_ms(book.page, client, book.policy(reply), self._objective) for reply in set(completions)}
        return [gain(times[reply], without) for reply in completions]
