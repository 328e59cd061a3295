"""Take in what has become of assignments: a group settles one, and a setback puts it back or drops it."""

from collections.abc import Mapping

import sqlalchemy as sa

from tercet.config import Config
from tercet.net.streams import Fields, Setback
from tercet.records import wire
from tercet.records.experience import TRAIN_TABLE, Group
from tercet_buffer.run import assignments, difficulty, snapshots, state
from tercet_buffer.run.alarms import Alarms, Watchdog
from tercet_buffer.run.leases import Leases
from tercet_buffer.run.plans import Plan
from tercet_buffer.run.tasksets import TaskSets
from tercet_buffer.tables import stored
from tercet_buffer.tables.admission import Admission


class _Arrivals:
    """The groups that settle assignments in one transaction, gathered so that a few statements store them all.

    Their assignments still look open in the database until `store` is called.
    """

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


class Intake:
    """The part of the ledger that reads outcomes. The first outcome of an assignment stands."""

    def __init__(
        self,
        config: Config,
        tasks: TaskSets,
        plan: Plan,
        admission: Admission,
        leases: Leases,
        alarms: Alarms,
        watchdog: Watchdog,
    ) -> None:
        self._config = config
        self._tasks = tasks
        self._plan = plan
        self._admission = admission
        self._leases = leases
        self._alarms = alarms
        self._watchdog = watchdog

    def receive(self, db: sa.Connection, run: state.Run, entries: Mapping[bytes, Fields]) -> None:
        """Apply entries of the experience stream, by their ids. A malformed one goes to the dead letters."""
        arrivals = _Arrivals(db)
        unassigned: list[stored.Decoded] = []
        for entry_id, fields in entries.items():
            try:
                if b"setback" in fields:
                    arrivals.store()  # a group that came before its setback stands
                    self.set_back(db, Setback.decode(fields[b"setback"]))
                    continue
                payload = fields.get(b"group", b"")
                group = self._admission.decode(payload)
                row = self._assignment_of(db, group)
                if row is None:
                    self._admission.check_unassigned(group)
                    self._admission.check_images(db, group)
                    unassigned.append((group, payload))
                elif row.state in assignments.OPEN and not arrivals.has(group):
                    self._admission.check_images(db, group)
                    self._settle(db, row, group, payload, arrivals)
                    self._note_score(db, run, row, group)
            except wire.MalformedError as error:
                arrivals.store()
                self._reject(db, entry_id, fields, str(error))
        arrivals.store()
        self._admission.add(db, unassigned)

    def set_back(self, db: sa.Connection, setback: Setback) -> None:
        """End a lease that gave no group."""
        self._leases.end(setback.lease)
        row = assignments.find_leased(db, setback.lease)
        if row is None:
            return
        was_dropped = assignments.set_back(db, row, setback)
        if was_dropped:
            self._watchdog.note_progress()
            problem = f"{self._locate(row)} was dropped ({setback.reason}): {setback.detail}"
            self._alarms.task_failed(setback.reason, problem)

    def _assignment_of(self, db: sa.Connection, group: Group) -> assignments.Row | None:
        if group.table not in self._admission.roles.assigned:
            return None
        return assignments.find(db, group.table, group.id)

    def _reject(self, db: sa.Connection, entry_id: bytes, fields: Fields, reason: str) -> None:
        stored.add_dead_letter(db, entry_id.decode(), reason, b"".join(fields.values()))
        self._alarms.warn("malformed", f"A stream entry went to the dead letters: {reason}")
        lease = fields.get(b"lease", b"").decode(errors="replace").replace("\0", "")
        self.set_back(db, Setback(lease, "failed", "malformed", reason))

    def _settle(
        self, db: sa.Connection, row: assignments.Row, group: Group, payload: bytes, arrivals: _Arrivals
    ) -> None:
        """Store an open assignment's group, or drop the assignment if a filter has refused the group."""
        if stored.find_group(db, group.table, group.id):
            raise wire.MalformedError(f"a client has already written the group '{group.id}'")
        is_demonstration = self._tasks.of(row.table_name).source_of(row.task_index).demonstrations
        version = row.version if is_demonstration else self._sampled_version(db, row, group)
        self._leases.end(row.lease)
        if group.table == TRAIN_TABLE and self._config.tasks.target_pass_rate:
            passed = difficulty.passes(group, self._config.tasks.pass_reward)
            difficulty.record(db, row.task_index, row.step, row.slot, passed)
        if group.filtered:
            reason = group.filtered if group.filtered in assignments.FILTERED else "filtered"
            assignments.discard(db, [row], reason, "")
        else:
            arrivals.add(row, version, group, payload)
        if not (group.filtered and self._plan.refills_without_limit):
            self._watchdog.note_progress()

    def _note_score(self, db: sa.Connection, run: state.Run, row: assignments.Row, group: Group) -> None:
        """Record whether the user's code managed to score a group."""
        if group.error:
            first_line = group.error.partition("\n")[0]
            self._alarms.task_failed(first_line, f"{self._locate(row)}: {group.error}")
        elif group.episode_rewards() or group.filtered or not self._config.algorithm.uses_rewards:
            self._alarms.task_scored()
            if group.table == TRAIN_TABLE and not run.scored:
                state.update(db, scored=True)

    def _sampled_version(self, db: sa.Connection, row: assignments.Row, group: Group) -> int:
        """The oldest version that sampled a group. Raises unless its assignment allows every version in it."""
        allowed = range(row.version, row.version + 1)
        if self._plan.follows_newest_version and group.table == TRAIN_TABLE:
            allowed = range((snapshots.newest_version(db) or 0) + 1)
        versions = []
        for experience in group.experiences:
            if experience.logprobs is None or experience.version is None or experience.version not in allowed:
                raise wire.MalformedError(
                    f"a rollout needs its logprobs and its version; version {row.version} was assigned"
                )
            versions.append(experience.version)
        return min(versions)

    def _locate(self, row: assignments.Row) -> str:
        return self._tasks.of(row.table_name).locate(row.task_index)
