"""`mode: eval`, which `tercet eval` runs."""

import sqlalchemy as sa

from tercet.config import Config
from tercet.errors import TercetError
from tercet_buffer.run.plans.base import Plan
from tercet_buffer.run.plans.explore import ExplorePlan
from tercet_buffer.tables.admission import TableRoles


class EvalPlan(ExplorePlan):
    """An explore-only run of no steps, which leaves only the evaluation of step 0."""

    is_monitored = False
    must_score = False

    @staticmethod
    def table_roles(config: Config) -> TableRoles:
        return Plan.table_roles(config)

    def open(self, db: sa.Connection) -> None:
        if not self._config.samples_held_out:
            raise TercetError("With no rewards, `mode: eval` has nothing to sample. `tercet eval` measures the loss.")
        super().open(db)
