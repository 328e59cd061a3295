"""The only code of this package that Tercet runs. It loads no torch, so workers stay small."""

from pathlib import Path
from typing import Any

from pagepush.clients import Client
from pagepush.language import Phrasebook
from pagepush.project import read_project
from pagepush.simulator import gain, load_ms


class LoadTimeGain:
    def __init__(self, folder: Path) -> None:
        project = read_project(folder)
        self._books, self._objective = [Phrasebook(page) for page in project.pages], project.objective

    def __call__(self, completions: list[str], row: dict[str, Any], **_: Any) -> list[float]:
        book, client = self._books[row["page"]], Client(**row["client"])
        without = load_ms(book.page, client, (), self._objective)
        times = {reply: load_ms(book.page, client, book.policy(reply), self._objective) for reply in set(completions)}
        return [gain(times[reply], without) for reply in completions]
