"""Pick the groups of a batch from tables."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sa

from tercet_buffer.db.schema import groups
from tercet_buffer.tables import holds

Order = Literal["fifo", "replay", "priority"]

_ORDERS: dict[Order, tuple[sa.ColumnElement[Any], ...]] = {
    "fifo": (groups.c.serial,),
    "replay": (groups.c.uses, groups.c.serial.desc()),
    "priority": ((sa.func.coalesce(groups.c.version, 0) - groups.c.uses).desc(), groups.c.serial.desc()),
}
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class Sampler:
    """How a reader's batches are picked."""

    tables: Mapping[str, float]  # each with its share of a batch
    size: int
    policy: Order = "fifo"
    max_uses: int | None = None
    # Whether to keep reusing the groups of a table that has ended, rather than take only its unread ones.
    reuse_after_end: bool = False

    def pick(self, db: sa.Connection, number: int) -> list[int] | None:
        """The serials of batch `number`: None if it has to wait for more groups, and empty if the data has ended."""
        ended = {table for table, count in holds.holders(db).items() if not count}
        found = {table: self._candidates(db, table, ended=table in ended) for table in sorted(self.tables)}
        taken: dict[str, int] = {}
        # A table that has ended and cannot fill its share gives what it has, and the others make up the rest.
        while len(taken) < len(found):
            sharing = {table: self.tables[table] for table in found if table not in taken}
            wanted = shares(sharing, self.size - sum(taken.values()), number)
            short = [table for table in sharing if len(found[table]) < wanted[table]]
            drained = [table for table in short if table in ended]
            if drained:
                taken |= {table: len(found[table]) for table in drained}
            elif short:
                return None
            else:
                taken |= wanted
        return [serial for table, serials in found.items() for serial in serials[: taken[table]]]

    def largest_share(self) -> int:
        """The most groups that a batch takes from one table, while all of them have enough."""
        return math.ceil(max(self.tables.values()) / math.fsum(self.tables.values()) * self.size)

    def _candidates(self, db: sa.Connection, table: str, *, ended: bool) -> list[int]:
        query = sa.select(groups.c.serial).filter_by(table_name=table)
        if self.policy == "fifo" or (ended and not self.reuse_after_end):
            query = query.filter_by(uses=0)
        elif self.max_uses:
            query = query.where(groups.c.uses < self.max_uses)
        return list(db.scalars(query.order_by(*_ORDERS[self.policy]).limit(self.size)))


def shares(weights: Mapping[str, float], size: int, number: int) -> dict[str, int]:
    """Split `size` by weight. Where it does not divide, the rounding turns with `number` and evens out over batches."""
    offset = (0.5 + number * _GOLDEN_RATIO) % 1
    total = math.fsum(weights.values())
    counts: dict[str, int] = {}
    weights_so_far = []
    for table, weight in weights.items():
        weights_so_far.append(weight)
        size_so_far = min(size, math.floor(math.fsum(weights_so_far) / total * size + offset))
        counts[table] = size_so_far - sum(counts.values())
    return counts
