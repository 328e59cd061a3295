"""Async, explore-only and train-only runs, and retention, in the ledger."""

import pytest

from support.groups import entry_for, experience, group_of
from support.ledgers import Bench, started
from tercet.errors import TercetError
from tercet.records import wire
from tercet.records.experience import Group
from tercet.v1.buffer_pb2 import RUN_STATE_FAILED, RUN_STATE_FINISHED
from tercet_buffer.db import schema
from tercet_buffer.tables import stored
from tercet_buffer.tables.sampling import Sampler

pytestmark = pytest.mark.usefixtures("database")

ASYNC = ("sync.mode=async", "sync.max_staleness=1", "steps=200")


def ids(groups):
    return [group.id for group in groups]


def test_async_hands_out_only_what_can_still_be_trained_even_after_a_restart(project):
    bench = started(project, *ASYNC)
    bench.train(1, 100)
    bench.open()
    while bench.explore().assignments:  # the trainer is slow
        pass
    assert bench.batch(102) and not bench.batch(103) and not bench.ledger.status().drops
    assert all(member.version >= 100 for group in bench.batch(102) for member in group.experiences)


def test_async_moves_an_explorer_to_new_weights_and_drops_a_straggler_only_once_it_is_stale(project):
    bench = started(project, *ASYNC)
    straggler, *others = bench.claim().assignments
    assert len(others) == 3 and straggler.any_version
    bench.send(*(entry_for(assignment, 0) for assignment in others))
    bench.record(1)
    claimed = bench.claim()
    assert claimed.weights.step == 1 and len(claimed.assignments) == 2
    assert bench.ledger.renew([straggler.lease]) and "versions/0" in bench.record(1).keep

    bench.send(entry_for(claimed.assignments[0], 1))
    assert ids(bench.batch(2)) == [others[2].id, claimed.assignments[0].id]
    assert dict(bench.ledger.status().drops) == {"stale": 1} and not bench.ledger.renew([straggler.lease])
    assert len(bench.claim().assignments) == 1  # in its place
    bench.send(entry_for(straggler, 0))
    assert straggler.id not in [row.id for row in bench.rows(schema.groups)]


def test_async_evaluates_with_the_exact_version(project):
    bench = started(project, *ASYNC, "eval.path=test.jsonl")
    evaluation, training = (claimed := bench.claim().assignments)[:3], claimed[3:]
    assert not any(assignment.any_version for assignment in evaluation)
    bench.send(*(entry_for(assignment, 0) for assignment in training))
    bench.record(1)
    assert (bench.claim().weights.step, len(bench.claim().assignments)) == (0, 0)
    assert bench.claim("b").weights.step == 1
    bench.send(*(entry_for(assignment, 0) for assignment in evaluation))
    assert bench.claim().weights.step == 1


def test_groups_are_collected_now_and_trained_on_later(project):
    bench = Bench(project.config("mode=explore", "steps=3"))
    claimed = bench.explore()
    assert (claimed.weights.step, claimed.weights.folder, len(claimed.assignments)) == (0, "", 6)
    assert bench.ledger.status().state == RUN_STATE_FINISHED and [line["step"] for line in project.metrics()] == [
        1,
        2,
        3,
    ]

    bench.open(project.config("mode=train", "steps=10", "tasks.per_step=4"))
    bench.epoch = bench.ledger.attach_trainer().epoch
    bench.record(0)
    assert ids(bench.batch(1) + bench.batch(2)) == ids(claimed.assignments)
    bench.train(1, 2)
    assert bench.ledger.check_trainer(bench.epoch) == 2
    bench.ledger.record_final(bench.epoch, 2)
    assert bench.ledger.status().state == RUN_STATE_FINISHED and [line["step"] for line in project.metrics()] == [1, 2]


def test_train_only_waits_for_writers_and_reuses_groups_up_to_the_cap(project):
    bench = started(project, "mode=train", "steps=50", "buffer.policy=replay", "buffer.max_uses=3")
    bench.tables.acquire("train", "w", 60)
    bench.tables.write([[wire.encode_group(group_of([0, 1], id="a"))]])
    bench.ledger.maintain()
    assert bench.ledger.status().detail == "waiting for writers to send groups for step 1"
    bench.tables.write([[wire.encode_group(group_of([0, 1], id="b"))]])
    bench.tables.release("train", "w")
    bench.ledger.maintain()
    bench.train(1, 3)
    assert bench.ledger.status().steps == 3 and [row.uses for row in bench.rows(schema.groups)] == [3, 3]


def test_train_only_with_no_data_fails(project):
    bench = started(project, "mode=train")
    bench.tables.acquire("train", "w", 60)
    bench.tables.release("train", "w")
    bench.ledger.maintain()
    assert bench.ledger.status().state == RUN_STATE_FAILED


@pytest.mark.parametrize(
    ("member", "reason"),
    [
        (experience([2], [9999]), "outside the vocabulary"),
        (experience([2] * 512, [3]), "exceed the model's context"),
        (experience([2], [3], temperature=0), "temperature"),
    ],
)
def test_what_would_stop_the_trainer_is_refused(project, member, reason):
    with pytest.raises(TercetError, match=reason):
        raise started(project, "mode=train").tables.write([[wire.encode_group(Group([member], table="train"))]])[0]


def test_an_async_batch_that_the_trainer_does_not_need_yet_waits_for_a_slow_group(project):
    bench = started(project, "steps=9", "sync={mode: async, max_staleness: 3}")
    slow, *others = bench.claim().assignments
    bench.send(*(entry_for(assignment, 0) for assignment in others))
    bench.record(1)
    bench.explore()
    assert len(bench.rows(schema.batches)) == 3
    bench.send(entry_for(slow, 0))
    assert slow.id in ids(bench.batch(4)) and not bench.ledger.status().drops


def test_writes_that_share_a_commit_stand_or_fall_alone(project):
    bench = started(project, "buffer.capacity=4")
    a, b, c, d = (wire.encode_group(group_of([1], table="notes", id=name)) for name in "abcd")
    commits = bench.store.commits
    first, broken, second, full = bench.tables.write([[a, b], [d, b"?"], [b, c], [d]])
    assert (first, second, full) == (2, 1, None) and "group 1" in str(broken) and bench.store.commits == commits + 1
    assert [row.id for row in bench.rows(schema.groups)] == ["a", "b", "c"]


def test_a_runs_own_tables_are_closed_to_clients_and_others_are_open_even_on_the_stream(project):
    bench = started(project)
    with pytest.raises(TercetError, match="filled by assignments"):
        raise bench.tables.write([[wire.encode_group(group_of([1], id="mine"))]])[0]
    bench.send(*[{b"group": wire.encode_group(group_of([1], table="notes"))}] * 2)
    assert len(bench.tables.read("me", 0, Sampler({"notes": 1}, 1))[1]) == len(bench.rows(schema.groups)) == 1


def test_retention_bounds_the_database_and_spares_what_recovery_needs(project):
    bench, sizes = started(project, "steps=60", "buffer.retention=3", "eval.path=test.jsonl", "eval.every=10"), []
    for checkpoint in range(5, 61, 5):
        bench.train(checkpoint - 4, checkpoint)
        bench.checkpoint(checkpoint)
        bench.tables.maintain()
        assert all(len(bench.batch(step)) == 2 for step in range(max(6, checkpoint - 4), checkpoint + 1))
        sizes.append(sum(len(bench.rows(table)) for table in schema.metadata.sorted_tables if table.name != "metrics"))
    assert len([row for row in bench.rows(schema.groups) if row.table_name == "train"]) == 5 * 2 + 3
    assert sizes[-2] - sizes[2] <= 40  # only the record of each published version
    bench.open()
    assert [line["step"] for line in project.metrics()] == list(range(60))


def test_a_run_whose_old_assignments_are_deleted_can_be_shortened(project):
    settings = ("buffer.retention=0", "checkpoint.keep=1")
    bench = started(project, "steps=5", *settings)
    bench.train(1, 2)
    bench.checkpoint(2)
    bench.tables.maintain()
    bench.open(project.config("steps=2", *settings))
    assert not bench.claim().assignments


def test_an_async_run_that_is_cut_short_accounts_for_what_was_under_way(project):
    bench = started(project, *ASYNC)
    bench.send(*(entry_for(assignment, 0) for assignment in bench.claim().assignments[:3]))
    bench.open(project.config(*ASYNC, "steps=1"))
    assert dict(bench.ledger.status().drops) == {"surplus": 2}


def test_groups_from_before_the_run_are_checked_when_they_are_picked(project):
    bench = started(project, "mode=train")
    with bench.store.writing() as db:
        for group in (
            Group([experience([2], [9999])], "bad", "train"),
            group_of([0, 1], id="a"),
            group_of([0, 1], id="b"),
        ):
            stored.add_group(db, group, wire.encode_group(group))
    bench.open()
    assert ids(bench.batch(1)) == ["a", "b"] and len(bench.rows(schema.dead_letters)) == 1


def test_reads_that_would_disturb_the_run_or_could_never_fill_are_refused(project):
    bench = started(project, "buffer.capacity=2")
    with pytest.raises(ValueError, match="belongs to the run"):
        bench.tables.read("me", 0, Sampler({"train": 1}, 1))
    with pytest.raises(ValueError, match="could never fill"):
        bench.tables.read("me", 0, Sampler({"mine": 1}, 3))
