"""Whatever order things happen in, and whatever is restarted, each assignment ends up exactly once."""

import json
import shutil
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from support.groups import entry_for
from support.ledgers import started
from tercet.net.streams import Setback
from tercet.schedule import Schedule
from tercet.v1.buffer_pb2 import RUN_STATE_FINISHED
from tercet_buffer.db import schema
from tercet_buffer.run.state import StaleTrainerError

STEPS = 6
pick = st.integers(0, 1000)


class LedgerMachine(RuleBasedStateMachine):
    def __init__(self, project, overrides):
        super().__init__()
        shutil.rmtree(project.run_dir, ignore_errors=True)
        self.project = project
        self.bench = started(
            project, f"steps={STEPS}", "eval.path=test.jsonl", "eval.limit=1", "eval.every=2", *overrides
        )
        self.schedule = Schedule(self.bench.config, STEPS)
        self.handed_out = []  # never emptied, so that old outcomes come late and twice
        self.first_seen, self.batches = {}, {}
        self.step, self.published, self.on_disk = 0, 0, {"versions/0"}
        self.bench.explore()
        self.bench.explore()  # with something scored, a restart resumes the run

    @rule(explorer=st.sampled_from("ab"), limit=st.integers(1, 4))
    def claim(self, explorer, limit):
        claimed = self.bench.claim(explorer, limit)
        for assignment in claimed.assignments:
            assert claimed.weights.folder in self.on_disk
            identity = (
                assignment.task_json,
                assignment.sampling.seed,
                None if assignment.any_version else claimed.weights.step,
            )
            assert self.first_seen.setdefault((assignment.table, assignment.id), identity) == identity
            self.handed_out.append((assignment, claimed.weights.step))

    @precondition(lambda self: self.handed_out)
    @rule(index=pick)
    def deliver(self, index):
        self.bench.send(entry_for(*self.handed_out[-1 - index % len(self.handed_out)]))

    @precondition(lambda self: self.handed_out)
    @rule(index=pick, kind=st.sampled_from(["failed", "lost", "bystander", "refused"]))
    def set_back(self, index, kind):
        self.bench.send(Setback(self.handed_out[-1 - index % len(self.handed_out)][0].lease, kind, kind).fields())

    @rule()
    def let_leases_expire(self):
        self.bench.let_leases_expire()

    @rule()
    def restart_buffer(self):
        self.bench.open()

    @rule()
    def restart_trainer(self):
        attached = self.bench.ledger.attach_trainer()
        with pytest.raises(StaleTrainerError):
            self.bench.record(self.step)
        assert attached.version == self.published
        self.bench.epoch, self.step = attached.epoch, attached.checkpoints[0].step if attached.checkpoints else 0

    @rule(checkpoint=st.booleans())
    def train(self, checkpoint):
        if self.bench.batch(self.step + 1) is None:
            return
        self.step += 1
        if publish := self.step > self.published and self.schedule.publishes(self.step):
            self.published = self.step
            self.on_disk.add(f"versions/{self.step}")
        self.on_disk &= set(self.bench.record(self.step, publish).keep)
        if checkpoint:
            self.bench.checkpoint(self.step)

    @invariant()
    def batches_never_change_and_respect_the_schedule(self):
        for step in range(1, STEPS + 1):
            if (batch := self.bench.batch(step)) is None:
                assert step not in self.batches
                return
            assert self.batches.setdefault(step, [group.id for group in batch]) == [group.id for group in batch]
            for version in (member.version for group in batch for member in group.experiences):
                if self.bench.config.is_async:
                    assert 0 <= step - 1 - version <= self.bench.config.sync.max_staleness
                else:
                    assert version == self.schedule.version_for(step)

    def teardown(self):
        """From wherever it got to, the run can be finished, and then it all adds up."""
        for _ in range(4 * STEPS):
            self.bench.let_leases_expire()
            self.bench.explore()
            self.train(checkpoint=False)
        self.bench.ledger.record_final(self.bench.epoch, STEPS)
        assert self.bench.ledger.status().state == RUN_STATE_FINISHED
        self.batches_never_change_and_respect_the_schedule()

        trained = Counter(name for batch in self.batches.values() for name in batch)
        for row in self.bench.rows(schema.assignments):
            if row.table_name == "train":
                assert trained.pop(f"{row.step}.{row.slot}", 0) + bool(row.reason) == 1, json.dumps(row._asdict())
        assert not trained
        assert [line["step"] for line in self.project.metrics()] == list(range(STEPS + 1))
        self.bench.store.close()


@pytest.mark.parametrize(
    "overrides",
    [(), ("sync.interval=2", "sync.offset=1"), ("sync.mode=async", "sync.max_staleness=1")],
    ids=["on-policy", "ahead", "async"],
)
def test_exactly_once(project, overrides):
    quick = settings(max_examples=6, stateful_step_count=60, derandomize=True, deadline=None, database=None)
    run_state_machine_as_test(lambda: LedgerMachine(project, overrides), settings=quick)
