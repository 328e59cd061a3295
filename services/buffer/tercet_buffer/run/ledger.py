"""The run's ledger. Each method is one transaction; none touches a socket or is thread-safe."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from tercet.config import Config
from tercet.net.streams import Fields, Setback
from tercet.records import wire
from tercet.records.experience import EVAL_TABLE, TRAIN_TABLE, Group
from tercet.schedule import Schedule
from tercet.v1 import buffer_pb2
from tercet.v1.common_pb2 import Snapshot
from tercet_buffer.db import schema
from tercet_buffer.db.store import Store
from tercet_buffer.run import assignments, difficulty, evaluation, metrics, plans, resume, retention, snapshots
from tercet_buffer.run.alarms import Alarms
from tercet_buffer.run.arrivals import Arrivals
from tercet_buffer.run.leases import Leases
from tercet_buffer.run.status import IDLE, RUN, read_status
from tercet_buffer.run.tasksets import TaskSets
from tercet_buffer.tables import stored
from tercet_buffer.tables.admission import Admission

LEASE_S = 6.0

Run = sa.Row[Any]


class StaleTrainerError(Exception):
    """A newer trainer has attached."""


class Ledger:
    def __init__(
        self, config: Config, store: Store, admission: Admission, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._config, self._store, self._admission, self._clock = config, store, admission, clock
        self._tasks = TaskSets(config)
        self._plan = plans.plan_for(config, self._tasks, admission)
        self._leases, self._explorers = Leases(LEASE_S, clock), Leases(LEASE_S, clock)
        self._alarms = Alarms(config.tasks.per_step)
        self._metrics_file = metrics.MetricsFile(config.run_dir)
        self._status, self._status_at, self._advanced_at = buffer_pb2.GetStatusResponse(), -1, -1
        with store.writing() as db:
            resume.open_run(db, config, self._tasks)
            self._leases.grant(assignments.held_leases(db))
        if config.mode == "train" and config.buffer.source:
            resume.import_source(store, config.buffer.source, config, admission)
        self._last_progress = clock()
        with self._advancing():
            pass

    def status(self) -> buffer_pb2.GetStatusResponse:
        """Polled by every service, on cores that the model needs, so it is read once for each change."""
        if self._status_at != self._store.commits:
            with self._store.reading() as db:
                self._status, self._status_at = read_status(db), self._store.commits
        return self._status

    def explorers(self) -> list[str]:
        return self._explorers.live()

    def claim(self, explorer: str, limit: int) -> buffer_pb2.ClaimResponse:
        if not explorer.isprintable():
            raise ValueError("the explorer's address should be host:port")
        self._explorers.grant([explorer])
        if self.status().state != buffer_pb2.RUN_STATE_RUNNING:
            return buffer_pb2.ClaimResponse()
        with self._store.reading() as db:
            held = assignments.held_by(db, explorer)
            if (version := self._plan.version_to_hand_out(db, held)) is None:
                return buffer_pb2.ClaimResponse()
            claimed = buffer_pb2.ClaimResponse(weights=snapshots.version(db, version))
            # While older work waits, this explorer gets no more, so that it runs dry and can go back for that.
            has_work = limit and assignments.oldest_pending_version(db) == version
        if has_work:
            with self._writing() as (db, _):
                # Where each side uses every core, an evaluation must be over before the trainer can get a batch.
                evaluating = EVAL_TABLE in [row.table_name for row in held] or assignments.has_pending(
                    db, EVAL_TABLE, version
                )
                table = EVAL_TABLE if evaluating and not self._config.overlaps else None
                for row, lease in assignments.lease(db, explorer, version, limit, len(self._explorers.live()), table):
                    assignment = self._tasks.assignment(row.table_name, row.step, row.slot, row.task_index)
                    assignment.lease, assignment.alone = lease, row.alone
                    claimed.assignments.append(assignment)
        self._leases.grant(assignment.lease for assignment in claimed.assignments)
        return claimed if held or claimed.assignments or self._config.mode == "serve" else buffer_pb2.ClaimResponse()

    def renew(self, leases: Sequence[str]) -> list[str]:
        return self._leases.renew(leases)

    def give_back(self, leases: Sequence[str]) -> None:
        with self._advancing() as (db, _):
            for lease in leases:
                self._set_back(db, Setback(lease, "lost", "lost", "its explorer or worker kept disappearing"))

    def receive(self, entries: Mapping[bytes, Fields]) -> None:
        """Take entries of the experience stream. Taking one twice changes nothing."""
        with self._advancing() as (db, run):
            arrivals = Arrivals(db)
            unassigned: list[stored.Decoded] = []
            for entry_id, fields in entries.items():
                try:
                    if b"setback" in fields:
                        arrivals.store()  # a group that came before its setback stands
                        self._set_back(db, Setback.decode(fields[b"setback"]))
                        continue
                    group = self._admission.decode(payload := fields.get(b"group", b""))
                    if group.table in self._admission.assigned and (row := assignments.find(db, group.table, group.id)):
                        if row.state not in ("stored", "dropped") and not arrivals.has(group):  # the first stands
                            self._settle(db, run, row, (group, payload), arrivals)
                    else:
                        self._admission.check_unassigned(group)
                        unassigned.append((group, payload))
                except wire.MalformedError as error:
                    arrivals.store()
                    stored.add_dead_letter(db, entry_id.decode(), str(error), b"".join(fields.values()))
                    self._alarms.warn("malformed", f"A stream entry went to the dead letters: {error}")
                    lease = fields.get(b"lease", b"").decode(errors="replace").replace("\0", "")
                    self._set_back(db, Setback(lease, "failed", "malformed", str(error)))
            arrivals.store()
            self._admission.add(db, unassigned)

    def maintain(self) -> None:
        """Call about once a second, and after a client has changed a table."""
        written_to = self._config.mode == "train" and self._advanced_at != self._store.commits
        if (expired := self._leases.expired()) or written_to:
            self.give_back(expired)
        if self._config.mode == "serve" and self.status().detail == IDLE:
            self._last_progress = self._clock()
        # User code that runs to its own limit is not a stall.
        limit = max(self._config.stall_timeout_s, 2 * self._config.rollout.timeout_s)
        if self._clock() - self._last_progress > limit:
            self.fail(f"Nothing has happened for {limit:g} s (`stall_timeout_s`) while {self.status().detail}.")

    def attach_trainer(self, address: str = "") -> buffer_pb2.AttachTrainerResponse:
        with self._writing() as (db, run):
            # The new trainer writes `final/` again, and the run must not end while it does.
            final_step = None if run.state == "running" else run.final_step
            trainer = {"trainer_epoch": run.trainer_epoch + 1, "trainer_address": address.replace("\0", "")}
            db.execute(schema.run.update().values(final_step=final_step, **trainer))
            return buffer_pb2.AttachTrainerResponse(
                epoch=run.trainer_epoch + 1,
                steps=run.steps,
                checkpoints=snapshots.checkpoints(db),
                version=snapshots.newest_version(db),
                needed_versions=filter(None, (snapshots.version(db, step) for step in self._needed_versions(db))),
                forgotten_batches=retention.forgotten_batches(db, self._config.buffer.retention),
                recorded_batches=stored.last_batch(db, stored.TRAINER),
            )

    def check_trainer(self, epoch: int) -> int:
        """Returns the run's length."""
        with self._store.reading() as db:
            return _current_run(db, epoch).steps

    def record_step(self, step: buffer_pb2.RecordStepRequest) -> buffer_pb2.RecordStepResponse:
        with self._advancing(step.epoch) as (db, _):
            if step.step > stored.last_batch(db, stored.TRAINER):
                raise ValueError(f"there is no batch {step.step} yet")
            metrics.record(db, metrics.TRAINER, step.step, step.metrics)
            if step.version_folder:
                folder, checksum = step.version_folder, step.version_checksum
                snapshots.record_version(db, step.step, folder, checksum, replace=step.is_rebuilt)
        self._last_progress = self._clock()
        return buffer_pb2.RecordStepResponse(explorers=self._explorers.live(), keep=self._needed_folders())

    def record_checkpoint(self, epoch: int, checkpoint: Snapshot) -> list[str]:
        with self._writing(epoch) as (db, _):
            keep = self._config.checkpoint.keep
            oldest = snapshots.record_checkpoint(db, checkpoint, keep, self._needed_versions(db))
            stored.acknowledge(db, stored.TRAINER, oldest)
        return self._needed_folders()

    def record_final(self, epoch: int, step: int) -> None:
        with self._advancing(epoch) as (db, _):
            db.execute(schema.run.update().values(final_step=step))

    def fail(self, reason: str, explorer: str = "") -> None:
        self._explorers.end(explorer)
        if explorer and self._explorers.live():
            self._alarms.warn("explorer", f"The explorer at {explorer} has left: {reason}")
            return
        with self._writing() as (db, _):
            _end(db, "failed", reason)

    def _settle(
        self, db: sa.Connection, run: Run, row: assignments.Row, decoded: stored.Decoded, arrivals: Arrivals
    ) -> None:
        group, payload = decoded
        if stored.find_group(db, group.table, group.id):
            raise wire.MalformedError(f"a client has already written the group '{group.id}'")
        is_given = self._tasks.of(row.table_name).source_of(row.task_index).demonstrations
        version = row.version if is_given else self._sampled_version(db, row, group)
        self._leases.end(row.lease)
        if group.table == TRAIN_TABLE and self._config.tasks.target_pass_rate:
            passed = difficulty.passes(group, self._config.tasks.pass_reward)
            difficulty.record(db, row.task_index, row.step, row.slot, passed)
        if group.filtered:
            reason = group.filtered if group.filtered in assignments.FILTERED else "filtered"
            assignments.discard(db, [row], reason, "")
        else:
            arrivals.add(row, version, group, payload)
        if not (group.filtered and self._config.is_async):  # there, filters that drop everything would never end
            self._last_progress = self._clock()
        if group.error:
            self._alarms.task_failed(group.error.partition("\n")[0], f"{self._locate(row)}: {group.error}")
        elif group.episode_rewards() or group.filtered or not self._config.algorithm.uses_rewards:
            self._alarms.task_scored()
            if group.table == TRAIN_TABLE and not run.scored:
                db.execute(schema.run.update().values(scored=True))

    def _sampled_version(self, db: sa.Connection, row: assignments.Row, group: Group) -> int:
        any_version = self._config.is_async and group.table == TRAIN_TABLE
        allowed = range((snapshots.newest_version(db) or 0) + 1) if any_version else [row.version]
        versions = [each.version for each in group.experiences if each.version is not None and each.version in allowed]
        if len(versions) < len(group.experiences) or any(each.logprobs is None for each in group.experiences):
            raise wire.MalformedError(
                f"a rollout needs its logprobs and its version; version {row.version} was assigned"
            )
        return min(versions)

    def _set_back(self, db: sa.Connection, setback: Setback) -> None:
        self._leases.end(setback.lease)
        if (row := assignments.find_leased(db, setback.lease)) and assignments.set_back(db, row, setback):
            self._last_progress = self._clock()
            problem = f"{self._locate(row)} was dropped ({setback.reason}): {setback.detail}"
            self._alarms.task_failed(setback.reason, problem)

    def _locate(self, row: assignments.Row) -> str:
        return self._tasks.of(row.table_name).locate(row.task_index)

    def _needed_versions(self, db: sa.Connection) -> list[int]:
        """The versions that open or future work is sampled with, oldest first."""
        to_come = self._plan.versions_to_come(db, Schedule(self._config, self._tasks.steps))
        return sorted(assignments.open_versions(db) | to_come)

    def _needed_folders(self) -> list[str]:
        with self._store.reading() as db:
            return snapshots.needed_folders(db, {*self._needed_versions(db), *self._plan.spare_versions(db)})

    @contextmanager
    def _writing(self, trainer_epoch: int | None = None) -> Iterator[tuple[sa.Connection, Run]]:
        with self._store.writing() as db:
            yield db, _current_run(db, trainer_epoch)

    @contextmanager
    def _advancing(self, trainer_epoch: int | None = None) -> Iterator[tuple[sa.Connection, Run]]:
        """A transaction that also records everything that follows from the change."""
        with self._writing(trainer_epoch) as (db, run):
            yield db, run
            self._advance(db, _current_run(db))
        self._advanced_at = self._store.commits
        with self._store.reading() as db:
            self._metrics_file.write_through(db, self._last_complete_step(db))

    def _advance(self, db: sa.Connection, run: Run) -> None:
        if run.state != "running" or (newest := snapshots.newest_version(db)) is None:
            return
        if reason := self._alarms.reason_to_stop(ever_scored=run.scored):
            _end(db, "failed", reason)
            return
        algorithm = self._config.algorithm
        for figures in self._plan.advance(db, Schedule(self._config, run.steps), newest):
            self._alarms.step_closed(has_signal=figures.get("rollout/no_signal", 1) < 1 or not algorithm.compares)
            unrewarded = not algorithm.uses_rewards and (
                figures["rollout/groups"] or "rollout/demonstrations" in figures
            )
            if ("rollout/reward" in figures or unrewarded) and not run.scored:
                db.execute(schema.run.update().values(scored=True))
        run = _current_run(db)
        evaluation.advance(db, Schedule(self._config, run.steps), self._tasks, newest)
        if self._config.is_async:
            self._leases.keep_only(assignments.held_leases(db))  # the plan drops work that has become too stale
        if (
            self._config.mode != "eval"
            and not run.scored
            and (metrics.last_step(db, metrics.ROLLOUT) or 0) == run.steps
        ):
            cause = (
                "Its tables had no group with a reward." if self._config.mode == "train" else self._alarms.last_problem
            )
            _end(db, "failed", f"No training sample was ever scored.\n{cause}")
        elif run.final_step == run.steps == self._last_complete_step(db) and self._config.mode != "serve":
            _end(db, "finished")

    def _last_complete_step(self, db: sa.Connection) -> int:
        """The last step up to which everything is trained and evaluated."""
        trained, steps = metrics.last_step(db, metrics.TRAINER), _current_run(db).steps
        awaited = list(assignments.unclosed_steps(db, EVAL_TABLE))
        if Schedule(self._config, steps).evaluates(steps) and metrics.last_step(db, metrics.EVAL) != steps:
            awaited.append(steps)
        # Until the next batch is there, a train-only step may turn out to be the last, and be evaluated.
        if self._config.mode == "train" and (last := stored.last_batch(db, stored.TRAINER)) < steps:
            awaited += [last] if self._config.eval and last else []
        return -1 if trained is None else min([trained, *(step - 1 for step in awaited)])


def _current_run(db: sa.Connection, trainer_epoch: int | None = None) -> Run:
    run = db.execute(RUN).one()
    if trainer_epoch not in (None, run.trainer_epoch):
        raise StaleTrainerError(f"epoch {trainer_epoch} has been replaced by epoch {run.trainer_epoch}")
    return run


def _end(db: sa.Connection, state: str, failure: str = "") -> None:
    db.execute(schema.run.update().filter_by(state="running").values(state=state, failure=failure.replace("\0", "")))
