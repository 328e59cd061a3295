"""A mode is its plan: how a run gets its batches, what explorers are given, and when the run ends."""

from tercet.config import BufferOnlyConfig, Config
from tercet_buffer.run.batches import hyperparameters
from tercet_buffer.run.plans.asynchronous import AsyncPlan
from tercet_buffer.run.plans.base import Plan
from tercet_buffer.run.plans.evaluate import EvalPlan
from tercet_buffer.run.plans.explore import ExplorePlan
from tercet_buffer.run.plans.fixed import FixedPlan
from tercet_buffer.run.plans.serve import ServePlan
from tercet_buffer.run.plans.supervised import SupervisedPlan
from tercet_buffer.run.plans.train import TrainPlan
from tercet_buffer.tables.admission import Admission, TableRoles

__all__ = ["BY_MODE", "Plan", "admission_for", "hyperparameters", "plan_class"]

BY_MODE: dict[str, type[Plan]] = {
    "both": FixedPlan,
    "explore": ExplorePlan,
    "eval": EvalPlan,
    "train": TrainPlan,
    "serve": ServePlan,
}


def plan_class(config: Config) -> type[Plan]:
    """The plan for a config. The mode `both` has three: by its algorithm and its schedule."""
    plan = BY_MODE[config.mode]
    if plan is FixedPlan and config.algorithm.is_supervised:
        return SupervisedPlan
    if plan is FixedPlan and config.is_async:
        return AsyncPlan
    return plan


def admission_for(config: Config | BufferOnlyConfig) -> Admission:
    """What the tables accept under a config's plan. Without a run, every table is open."""
    roles = plan_class(config).table_roles(config) if isinstance(config, Config) else TableRoles()
    return Admission(config, roles)
