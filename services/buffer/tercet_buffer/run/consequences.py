"""What follows from a change in the ledger: steps close, evaluations begin and end, and at last the run ends."""

import sqlalchemy as sa

from tercet.config import Config
from tercet.records.experience import EVAL_TABLE
from tercet.schedule import Schedule
from tercet_buffer.run import assignments, evaluation, metrics, snapshots, state
from tercet_buffer.run.alarms import Alarms
from tercet_buffer.run.metrics import Metrics
from tercet_buffer.run.plans import Plan
from tercet_buffer.run.tasksets import TaskSets


class Consequences:
    """The part of the ledger that moves the run on. Asking it twice changes nothing."""

    def __init__(self, config: Config, tasks: TaskSets, plan: Plan, alarms: Alarms) -> None:
        self._config = config
        self._tasks = tasks
        self._plan = plan
        self._alarms = alarms

    def record(self, db: sa.Connection) -> None:
        """Record everything that the ledger's present state allows."""
        run = state.current(db)
        newest = snapshots.newest_version(db)
        if run.state != "running" or newest is None:
            return
        reason = self._alarms.reason_to_stop(
            ever_scored=run.scored, count_under_way=lambda: assignments.count_open(db)["leased"]
        )
        if reason:
            state.end(db, "failed", reason)
            return
        self._advance_training(db, run, newest)
        run = state.current(db)  # the plan may have ended it early
        if self._config.samples_held_out:
            evaluation.advance(db, Schedule(self._config, run.steps), self._tasks, newest)
        self._end_if_over(db, run)

    def last_complete_step(self, db: sa.Connection) -> int:
        """The last step up to which everything is trained and evaluated, or -1 if there is none."""
        trained = metrics.last_step(db, metrics.TRAINER)
        if trained is None:
            return -1
        run = state.current(db)
        incomplete = [*assignments.unclosed_steps(db, EVAL_TABLE), *self._plan.provisional_steps(db, run.steps)]
        if self._awaits_last_evaluation(db, run):
            incomplete.append(run.steps)
        return min([trained, *(step - 1 for step in incomplete)])

    def _awaits_last_evaluation(self, db: sa.Connection, run: state.Run) -> bool:
        """Whether the last step lacks an evaluation. It may be trained before it turns out to be the last."""
        config = self._config
        if config.measures_held_out_loss and run.final_step != run.steps:  # the trainer records the loss first
            return True
        is_sampled = config.samples_held_out and Schedule(config, run.steps).evaluates(run.steps)
        return is_sampled and metrics.last_step(db, metrics.EVAL) != run.steps

    def _advance_training(self, db: sa.Connection, run: state.Run, newest: int) -> None:
        for summary in self._plan.advance(db, Schedule(self._config, run.steps), newest):
            self._alarms.step_closed(summary, compares=self._config.algorithm.compares)
            if not run.scored and self._can_be_learned_from(summary):
                state.update(db, scored=True)

    def _can_be_learned_from(self, summary: Metrics) -> bool:
        if "rollout/reward" in summary:
            return True
        has_groups = summary["rollout/groups"] > 0 or "rollout/demonstrations" in summary
        return has_groups and not self._config.algorithm.uses_rewards

    def _end_if_over(self, db: sa.Connection, run: state.Run) -> None:
        lacks_scores = self._plan.must_score and not run.scored
        if lacks_scores and (metrics.last_step(db, metrics.ROLLOUT) or 0) == run.steps:
            cause = self._plan.why_unscored() or self._alarms.last_problem
            state.end(db, "failed", f"No training sample was ever scored.\n{cause}")
        elif not self._plan.is_served and run.final_step == run.steps == self.last_complete_step(db):
            state.end(db, "finished")
