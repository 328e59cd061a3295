"""Groups that settle assignments, gathered so that a few statements store them all."""

import sqlalchemy as sa

from tercet.records.experience import Group
from tercet_buffer.run import assignments
from tercet_buffer.tables import stored


class Arrivals:
    """Lasts for one transaction. Its assignments still look open in the database until `store` is called."""

    def __init__(self, db: sa.Connection) -> None:
        self._db = db
        self._groups: dict[stored.Key, stored.Decoded] = {}
        self._rows: list[assignments.Row] = []
        self._versions: list[int] = []

    def has(self, group: Group) -> bool:
        return (group.table, group.id) in self._groups

    def add(self, row: assignments.Row, version: int, group: Group, payload: bytes) -> None:
        self._groups[group.table, group.id] = group, payload
        self._rows.append(row)
        self._versions.append(version)

    def store(self) -> None:
        stored.add_groups(self._db, list(self._groups.values()))
        assignments.store(self._db, self._rows, self._versions)
        self._groups, self._rows, self._versions = {}, [], []
