"""The run's ledger. Each method is one transaction; none touches a socket or is thread-safe."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from tercet import wire
from tercet.config import Config
from tercet.config.schema import MIN_TEMPERATURE
from tercet.errors import TercetError
from tercet.experience import EVAL_TABLE, TRAIN_TABLE, Group
from tercet.streams import Fields, Setback
from tercet.v1 import buffer_pb2
from tercet.v1.common_pb2 import Snapshot
from tercet_buffer import assignments, metrics, resume, schema, snapshots, steps, tables
from tercet_buffer.alarms import Alarms
from tercet_buffer.leases import Leases
from tercet_buffer.status import read_status
from tercet_buffer.store import Store
from tercet_buffer.tasksets import TaskSets

LEASE_S = 6.0

Run = sa.Row[Any]


class StaleTrainerError(Exception):
    """A newer trainer has attached."""


class Ledger:
    def __init__(self, config: Config, store: Store, clock: Callable[[], float] = time.monotonic) -> None:
        self._config, self._store, self._clock = config, store, clock
        self._tasks = TaskSets(config)
        self._leases, self._explorers = Leases(LEASE_S, clock), Leases(LEASE_S, clock)
        self._alarms = Alarms(config.tasks.per_step)
        self._metrics_file = metrics.MetricsFile(config.run_dir)
        self._last_progress = clock()
        self._status, self._status_at = buffer_pb2.GetStatusResponse(), -1
        with store.writing() as db:
            self._epoch = resume.open_run(db, config, self._tasks)
            self._leases.grant(assignments.held_leases(db))
        with self._advancing():
            pass

    def status(self) -> buffer_pb2.GetStatusResponse:
        """Polled by every service, on cores that the model needs, so it is read once for each change."""
        if self._status_at != self._store.commits:
            with self._store.reading() as db:
                self._status, self._status_at = read_status(db), self._store.commits
        return self._status

    def claim(self, explorer: str, limit: int, version: int | None) -> buffer_pb2.ClaimResponse:
        self._explorers.grant([explorer])
        with self._store.reading() as db:
            oldest = assignments.oldest_version(db, "pending")
        if oldest is None or version not in (None, oldest) or self.status().state != buffer_pb2.RUN_STATE_RUNNING:
            return buffer_pb2.ClaimResponse()
        with self._writing() as (db, _):
            claimed = buffer_pb2.ClaimResponse(weights=snapshots.version(db, oldest))
            for row, lease in assignments.lease(db, explorer, oldest, limit, len(self._explorers.live())):
                assignment = self._tasks.assignment(row.table_name, row.step, row.slot, row.task_index)
                assignment.lease, assignment.alone = lease, row.alone
                claimed.assignments.append(assignment)
        self._leases.grant(assignment.lease for assignment in claimed.assignments)
        return claimed

    def renew(self, leases: Sequence[str]) -> list[str]:
        return self._leases.renew(leases)

    def give_back(self, leases: Sequence[str]) -> None:
        with self._advancing() as (db, _):
            for lease in leases:
                self._set_back(db, Setback(lease, "lost", "lost", "its explorer or worker kept disappearing"))

    def receive(self, entries: Mapping[bytes, Fields]) -> None:
        """Take entries of the experience stream. Taking one twice changes nothing."""
        with self._advancing() as (db, run):
            for entry_id, fields in entries.items():
                try:
                    if b"setback" in fields:
                        self._set_back(db, Setback.decode(fields[b"setback"]))
                    else:
                        self._add_group(db, run, fields.get(b"group", b""))
                except wire.MalformedError as error:
                    tables.add_dead_letter(db, entry_id.decode(), str(error), b"".join(fields.values()))
                    self._alarms.warn("malformed", f"A stream entry went to the dead letters: {error}")
                    lease = fields.get(b"lease", b"").decode(errors="replace").replace("\0", "")
                    self._set_back(db, Setback(lease, "failed", "malformed", str(error)))

    def check_deadlines(self) -> None:
        if expired := self._leases.expired():
            self.give_back(expired)
        # User code that runs to its own limit is not a stall.
        limit = max(self._config.stall_timeout_s, 2 * self._config.rollout.timeout_s)
        if self._clock() - self._last_progress > limit:
            self.fail(f"Nothing has happened for {limit:g} s (`stall_timeout_s`) while {self.status().detail}.")

    def attach_trainer(self) -> buffer_pb2.AttachTrainerResponse:
        with self._writing() as (db, run):
            db.execute(schema.run.update().values(trainer_epoch=run.trainer_epoch + 1))
            return buffer_pb2.AttachTrainerResponse(
                epoch=run.trainer_epoch + 1,
                steps=run.steps,
                checkpoints=snapshots.checkpoints(db),
                version=snapshots.newest_version(db),
            )

    def check_trainer(self, epoch: int) -> None:
        with self._store.reading() as db:
            self._check_epochs(db.execute(schema.run.select()).one(), epoch)

    def record_step(self, step: buffer_pb2.RecordStepRequest) -> buffer_pb2.RecordStepResponse:
        with self._advancing(step.epoch) as (db, _):
            if step.step > tables.last_batch(db, tables.TRAINER):
                raise ValueError(f"there is no batch {step.step} yet")
            db.execute(schema.run.update().values(vocab_size=step.vocab_size or None))
            metrics.record(db, metrics.TRAINER, step.step, step.metrics)
            if step.version_folder:
                snapshots.record_version(db, step.step, step.version_folder)
        self._last_progress = self._clock()
        return buffer_pb2.RecordStepResponse(explorers=self._explorers.live(), keep=self._needed_folders())

    def record_checkpoint(self, epoch: int, checkpoint: Snapshot) -> list[str]:
        with self._writing(epoch) as (db, _):
            snapshots.record_checkpoint(db, checkpoint, self._config.checkpoint.keep)
        return self._needed_folders()

    def record_final(self, epoch: int, step: int) -> None:
        with self._advancing(epoch) as (db, _):
            db.execute(schema.run.update().values(final_step=step))

    def fail(self, reason: str) -> None:
        with self._writing() as (db, _):
            _end(db, "failed", reason)

    def _add_group(self, db: sa.Connection, run: Run, payload: bytes) -> None:
        group = wire.decode_group(payload, run.vocab_size)
        if not (row := assignments.find(db, group.table, group.id)):
            raise wire.MalformedError(f"the table '{group.table}' has no assignment '{group.id}'")
        if row.state in ("stored", "dropped"):
            return  # whichever came first stands
        _check_rollout(group, row)
        tables.add_group(db, group, payload)
        assignments.store(db, row)
        self._leases.end(row.lease)
        self._last_progress = self._clock()
        if group.error:
            self._alarms.task_failed(group.error.partition("\n")[0], f"{self._locate(row)}: {group.error}")
        elif group.episode_rewards():
            self._alarms.task_scored()
            if group.table == TRAIN_TABLE and not run.scored:
                db.execute(schema.run.update().values(scored=True))

    def _set_back(self, db: sa.Connection, setback: Setback) -> None:
        self._leases.end(setback.lease)
        if (row := assignments.find_leased(db, setback.lease)) and assignments.set_back(db, row, setback):
            self._last_progress = self._clock()
            problem = f"{self._locate(row)} was dropped ({setback.reason}): {setback.detail}"
            self._alarms.task_failed(setback.reason, problem)

    def _locate(self, row: assignments.Row) -> str:
        return self._tasks.file(row.table_name).locate(row.task_index)

    def _needed_folders(self) -> list[str]:
        with self._store.reading() as db:
            return snapshots.needed_folders(db, steps.oldest_needed_version(db, self._tasks))

    def _check_epochs(self, run: Run, trainer_epoch: int | None) -> None:
        if run.buffer_epoch != self._epoch:
            raise TercetError("A newer buffer has taken over this run.")
        if trainer_epoch not in (None, run.trainer_epoch):
            raise StaleTrainerError(f"epoch {trainer_epoch} has been replaced by epoch {run.trainer_epoch}")

    @contextmanager
    def _writing(self, trainer_epoch: int | None = None) -> Iterator[tuple[sa.Connection, Run]]:
        with self._store.writing() as db:
            run = db.execute(schema.run.select().with_for_update()).one()
            self._check_epochs(run, trainer_epoch)
            yield db, run

    @contextmanager
    def _advancing(self, trainer_epoch: int | None = None) -> Iterator[tuple[sa.Connection, Run]]:
        """A transaction that also records everything that follows from the change."""
        with self._writing(trainer_epoch) as (db, run):
            yield db, run
            self._advance(db, db.execute(schema.run.select()).one())
        with self._store.reading() as db:
            self._metrics_file.write_through(db, self._last_complete_step(db))

    def _advance(self, db: sa.Connection, run: Run) -> None:
        if run.state != "running":
            return
        if reason := self._alarms.reason_to_stop(ever_scored=run.scored):
            _end(db, "failed", reason)
            return
        steps.plan(db, self._tasks)
        steps.close_evaluations(db)
        for figures in steps.close_batches(db, self._config):
            self._alarms.step_closed(has_signal=figures.get("rollout/no_signal", 1) < 1)
        if not run.scored and tables.last_batch(db, tables.TRAINER) == run.steps:
            _end(db, "failed", f"No training sample was ever scored.\n{self._alarms.last_problem}")
        elif run.final_step == run.steps == self._last_complete_step(db):
            _end(db, "finished")

    def _last_complete_step(self, db: sa.Connection) -> int:
        """The last step up to which everything is trained and evaluated."""
        trained, schedule = metrics.last_step(db, metrics.TRAINER), self._tasks.schedule
        awaited = list(assignments.unclosed_steps(db, EVAL_TABLE))
        if schedule.evaluates(schedule.steps) and metrics.last_step(db, metrics.EVAL) != schedule.steps:
            awaited.append(schedule.steps)
        return -1 if trained is None else min([trained, *(step - 1 for step in awaited)])


def _end(db: sa.Connection, state: str, failure: str | None = None) -> None:
    db.execute(schema.run.update().filter_by(state="running").values(state=state, failure=failure))


def _check_rollout(group: Group, row: assignments.Row) -> None:
    for experience in group.experiences:
        if experience.version != row.version:
            raise wire.MalformedError(f"sampled with version {experience.version}, not the assigned {row.version}")
        if experience.logprobs is None or (group.table == TRAIN_TABLE and experience.temperature < MIN_TEMPERATURE):
            raise wire.MalformedError("a rollout needs its logprobs and, to be trained on, a temperature above 0")
