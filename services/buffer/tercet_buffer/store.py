"""Open the database, bring its schema up to date, and hand out transactions."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config as AlembicConfig
from alembic.util import CommandError

from tercet import folders
from tercet.errors import TercetError, first_line


class Store:
    def __init__(self, run_dir: Path) -> None:
        self.commits = 0
        path = run_dir / folders.LEDGER
        self._engine = sa.create_engine(sa.URL.create("sqlite", database=str(path)), connect_args={"timeout": 30})
        sa.event.listen(self._engine, "connect", _configure_sqlite)
        sa.event.listen(self._engine, "begin", _begin_sqlite)
        try:
            self._migrate()
        except CommandError:
            raise TercetError(f"{path} was written by a newer Tercet. Upgrade to open it.") from None
        except sa.exc.DBAPIError as error:
            raise TercetError(f"The ledger {path} cannot be opened: {first_line(error.orig or error)}.") from None

    @classmethod
    def existing(cls, run_dir: Path) -> "Store":
        if not (run_dir / folders.LEDGER).is_file():
            raise TercetError(f"{run_dir} is not a run folder: it has no {folders.LEDGER}.")
        return cls(run_dir)

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with self._engine.connect() as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """On disk when the block ends, or not at all."""
        with self._engine.connect().execution_options(writing=True) as connection, connection.begin():
            yield connection
        self.commits += 1

    def close(self) -> None:
        self._engine.dispose()

    def _migrate(self) -> None:
        config = AlembicConfig()
        config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        with self._engine.begin() as connection:
            config.attributes["connection"] = connection
            command.upgrade(config, "head")


def _configure_sqlite(connection: Any, _: object) -> None:
    connection.isolation_level = None  # the driver would otherwise leave reads and DDL outside the transaction
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")


def _begin_sqlite(connection: sa.Connection) -> None:
    connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writing") else "BEGIN")
