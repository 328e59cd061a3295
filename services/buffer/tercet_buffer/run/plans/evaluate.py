"""`mode: eval`, which `tercet eval` runs."""

from tercet.config import Config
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
