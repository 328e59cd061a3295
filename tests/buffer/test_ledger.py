import json
import shutil
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from support.groups import entry_for
from support.ledgers import Bench, started
from tercet.errors import TercetError
from tercet.net.streams import Setback
from tercet.v1.buffer_pb2 import RUN_STATE_FAILED, RUN_STATE_FINISHED, RUN_STATE_RUNNING
from tercet.weights import folders
from tercet_buffer.db import schema
from tercet_buffer.db.store import Store
from tercet_buffer.run import assignments
from tercet_buffer.run.ledger import LEASE_S
from tercet_buffer.run.state import StaleTrainerError
from tercet_buffer.tables import stored

pytestmark = pytest.mark.usefixtures("database")


def test_the_migrations_build_the_schema(project):
    with started(project).store.reading() as db:
        assert compare_metadata(MigrationContext.configure(db), schema.metadata) == []


def test_a_ledger_from_a_newer_release_is_refused(project):
    with started(project).store.writing() as db:
        db.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(TercetError, match="newer Tercet"):
        Store(project.config())


def test_work_is_handed_out_only_for_published_versions_oldest_first(project):
    bench = Bench(project.config("steps=4", "sync.interval=2", "sync.offset=1"))
    assert not bench.claim().assignments
    bench.record(0)
    first = bench.claim()
    assert (first.weights.folder, [assignment.step for assignment in first.assignments]) == (
        "versions/0",
        [1, 1, 2, 2, 3, 3],
    )
    bench.send(*(entry_for(assignment, 0) for assignment in first.assignments[:4]))
    bench.record(1, publish=False)
    bench.record(2)
    assert not bench.claim().assignments  # it must finish version 0 first
    assert [(assignment.id, assignment.any_version) for assignment in bench.claim("b").assignments] == [("4.0", False)]
    bench.ledger.give_back([first.assignments[5].lease])
    assert not bench.claim("b").assignments  # nor does this one get more, while older work waits
    bench.send(entry_for(first.assignments[4], 0))
    assert [assignment.id for assignment in bench.claim().assignments] == ["3.1"]


def test_explorers_get_a_fair_share(project):
    bench = Bench(project.config("tasks.per_step=6"))
    for explorer in "abc":
        bench.claim(explorer)
    assert bench.record(0).explorers == ["a", "b", "c"]
    assert [len(bench.claim(explorer).assignments) for explorer in "aabc"] == [2, 0, 2, 2]


def test_an_expired_lease_is_handed_out_again_with_the_same_id_and_seed(project):
    bench = started(project)
    renewed, abandoned = bench.claim().assignments
    for _ in range(3):
        bench.now += LEASE_S - 1
        assert bench.ledger.renew([renewed.lease]) == [renewed.lease]
        bench.ledger.maintain()
    (again,) = bench.claim("b").assignments
    assert (again.id, again.sampling, again.task_json) == (abandoned.id, abandoned.sampling, abandoned.task_json)
    assert bench.ledger.renew([abandoned.lease, again.lease]) == [again.lease]


def test_the_first_outcome_stands_and_a_batch_never_changes(project):
    bench = started(project)
    stored, dropped = bench.claim().assignments
    bench.send(entry_for(stored, 0, rewards=[1, 2]), entry_for(stored, 0, rewards=[3, 4]))
    assert bench.batch(1) is None
    bench.send(Setback(dropped.lease, "refused", "prompt_too_long").fields())
    bench.send(entry_for(dropped, 0), Setback(stored.lease, "refused", "late").fields())
    bench.open()
    assert [group.episode_rewards() for group in bench.batch(1)] == [{0: 1, 1: 2}]
    assert dict(bench.ledger.status().drops) == {"prompt_too_long": 1}
    assert [row.uses for row in bench.rows(schema.groups)] == [1]


def test_a_setback_behind_its_group_in_one_read_changes_nothing(project):
    bench = started(project)
    first, second = bench.claim().assignments
    late = Setback(first.lease, "refused", "late").fields()
    bench.send(entry_for(first, 0), late, entry_for(second, 0))
    assert len(bench.batch(1)) == 2 and not bench.ledger.status().drops


@pytest.mark.parametrize(
    ("kind", "tries"), [("failed", assignments.MAX_FAILURES), ("lost", assignments.MAX_LOSSES), ("bystander", None)]
)
def test_only_failures_spend_attempts(project, kind, tries):
    bench, seen = started(project, "tasks.per_step=1"), []
    while (claimed := bench.claim().assignments) and len(seen) < 40:
        seen += claimed
        bench.send(Setback(claimed[0].lease, kind, "why").fields())
    assert len(seen) == (tries or 40)
    assert seen[1].alone == (kind != "lost")
    assert bench.batch(1) == ([] if tries else None)


def test_a_malformed_entry_is_dead_lettered_and_its_neighbours_are_stored(project):
    bench = started(project)
    good, wrong = bench.claim().assignments
    stranger = type(good)(id="99.0", table="train", task_json=good.task_json)
    entries = [{b"group": b"\xc1"}, {b"other": b""}, {b"setback": b"\x80"}, entry_for(stranger, 0), entry_for(wrong, 7)]
    bench.send(*entries, entry_for(good, 0))
    reasons = [row.reason for row in bench.rows(schema.dead_letters)]
    assert len(reasons) == 5 and "has none '99.0'" in str(reasons) and "version 0 was assigned" in str(reasons)
    assert [row.id for row in bench.rows(schema.groups)] == [good.id]
    assert [assignment.id for assignment in bench.claim().assignments] == [wrong.id]


@pytest.mark.parametrize(("count", "sizes"), [(1, [1, 1]), (5, [4, 1, 4, 1])])
def test_each_epoch_has_every_task_once_with_fresh_seeds(project, count, sizes):
    project.write_tasks("train.jsonl", count)
    bench, handed_out = started(project, "epochs=2", "tasks.per_step=4"), []
    for step in range(1, len(sizes) + 1):
        handed_out += bench.explore().assignments
        bench.record(step)
    assert [len(bench.batch(step + 1)) for step in range(bench.ledger.status().steps)] == sizes
    ids = [json.loads(assignment.task_json)["id"] for assignment in handed_out]
    assert sorted(ids[:count]) == sorted(ids[count:]) == list(range(count))
    assert len({assignment.sampling.seed for assignment in handed_out}) == 2 * count


def test_a_version_in_use_is_kept_whatever_is_published_after_it(project):
    bench = started(project, "steps=9", "eval.path=test.jsonl", "checkpoint.keep=1")
    claimed = bench.claim("stalled").assignments
    bench.send(*(entry_for(assignment, 0) for assignment in claimed[1:]))  # one task of the first evaluation stalls
    bench.train(1, 3)
    for step in (2, 3):
        keep = bench.checkpoint(step)
    assert sorted(keep) == ["checkpoints/3", "versions/0", "versions/3"]
    bench.send(entry_for(claimed[0], 0))
    assert sorted(bench.record(3).keep) == ["checkpoints/3", "versions/3"]


def test_a_delta_keeps_every_version_back_to_the_last_full_one(project):
    bench, kept = started(project, "steps=9"), []
    for step, suffix in enumerate((".delta", ".delta", "", ".delta"), start=1):
        bench.explore()
        kept.append(sorted(name.removeprefix("versions/") for name in bench.record(step, suffix=suffix).keep))
    assert kept == [["0", "1.delta"], ["0", "1.delta", "2.delta"], ["3"], ["3", "4.delta"]]


def test_a_replaced_trainer_or_buffer_is_fenced_off(project):
    bench = started(project)
    bench.explore()
    bench.ledger.attach_trainer()
    with pytest.raises(StaleTrainerError):
        bench.record(1)
    with pytest.raises(StaleTrainerError):
        bench.checkpoint(1)
    assert bench.ledger.status().version == 0
    with closing(Store(bench.config)) as successor:
        successor.take_over()
    with pytest.raises(TercetError, match="newer buffer"):
        bench.ledger.fail("stale")


def test_the_run_finishes_once_the_final_model_and_the_last_evaluation_exist(project):
    bench = started(project, "eval.path=test.jsonl")
    bench.train(1, 2)
    bench.ledger.record_final(bench.epoch, 2)
    assert bench.ledger.status().detail == "waiting for an explorer to claim the evaluation of step 2"
    assert [line["step"] for line in project.metrics()] == [0, 1]
    bench.explore(rewards=[1.0])
    assert bench.ledger.status().state == RUN_STATE_FINISHED
    assert [line.get("eval/reward") for line in project.metrics()] == [0.5, None, 1.0]
    assert all(group.table == "train" for step in (1, 2) for group in bench.batch(step))


def test_metrics_are_rebuilt_from_the_ledger_and_no_step_appears_twice(project):
    bench = started(project, "steps=3")
    bench.train(1, 2)
    before = project.metrics()
    (project.run_dir / "metrics.jsonl").write_text('{"step": 1}\n{"ste')
    bench.open()
    bench.record(1)
    assert project.metrics() == before and [line["step"] for line in before] == [1, 2]


def test_a_new_learning_rate_applies_after_the_last_recorded_batch(project):
    bench = started(project)
    bench.explore()
    bench.open(project.config("optimizer.lr=0.5", "steps=3"))
    bench.train(1, 3)
    with bench.store.reading() as db:
        assert [stored.batch_hyperparameters(db, stored.TRAINER, n)["lr"] for n in (1, 2, 3)] == [0.01, 0.5, 0.5]


def test_a_run_can_be_shortened_to_its_last_batch_and_lengthened_again(project):
    bench = started(project, "steps=5", "sync.offset=2")
    bench.send(*(entry_for(assignment, 0) for assignment in bench.claim().assignments[:5]))
    with pytest.raises(TercetError, match="has 2 already"):
        bench.open(project.config("steps=1", "sync.offset=2"))
    bench.open(project.config("steps=2", "sync.offset=2"))
    bench.train(1, 2)
    bench.ledger.record_final(bench.epoch, 2)
    assert bench.ledger.status().state == RUN_STATE_FINISHED
    bench.open(project.config("steps=3", "sync.offset=2"))
    assert [assignment.id for assignment in bench.explore().assignments] == ["3.0", "3.1"]
    assert len(bench.batch(3)) == 2


@pytest.mark.parametrize(
    "change", ["model.path=./other", "tasks.path=test.jsonl", "rollout.samples=5", "sync.mode=async"]
)
def test_a_change_of_the_fingerprint_is_refused_by_name(project, monkeypatch, change):
    monkeypatch.chdir(project.folder)
    shutil.copytree(project.settings["model"]["path"], "other")
    bench = started(project)
    bench.explore()
    with pytest.raises(TercetError, match=f"another `{change.partition('=')[0]}`"):
        bench.open(project.config(change))


def test_a_run_folder_can_move_away_from_its_model(project):
    bench = started(project)
    bench.explore()
    bench.store.close()
    moved = project.folder / "archive" / "run"
    moved.parent.mkdir()
    project.run_dir.rename(moved)
    bench.open(project.config(f"run_dir={moved}"))
    assert len(bench.batch(1)) == 2


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["model.path=./final", "model.lora={}"], "model.path"),
        (["model.path=./final", "algorithm.kl_loss=0.1"], "model.path"),
        (["algorithm={name: distill, teacher: ./final}"], "algorithm.teacher"),
        (["model.path=./final"], None),  # its checkpoints have all the weights that it uses
    ],
)
def test_a_run_does_not_resume_on_a_frozen_model_that_was_trained_further(project, monkeypatch, overrides, key):
    def write_final(notes):
        with folders.writing(project.folder / "final") as folder:
            folders.copy_files(project.settings["model"]["path"], folder)
            (folder / "README.md").write_text(notes)

    monkeypatch.chdir(project.folder)
    write_final("step 2")
    bench = started(project, *overrides)
    bench.explore()
    write_final("step 4")
    if key:
        with pytest.raises(TercetError, match=f"the weights at `{key}` have changed"):
            bench.open()
        write_final("step 2")
    bench.open()
    assert len(bench.batch(1)) == 2


def test_a_reward_that_never_works_fails_the_run_and_the_mended_run_starts_over(project):
    bench = started(project, "steps=50")
    for step in range(1, 5):
        assert bench.ledger.status().state == RUN_STATE_RUNNING
        bench.explore(rewards=[None, None], error="KeyError: 'oops'")
        if bench.batch(step):
            bench.record(step)
    assert bench.ledger.status().state == RUN_STATE_FAILED and "KeyError: 'oops'" in bench.ledger.status().detail
    bench.open()
    assert (bench.ledger.status().state, bench.ledger.status().step, bench.batch(1)) == (RUN_STATE_RUNNING, 0, None)


def test_a_run_that_ends_without_one_score_has_failed(project):
    bench = started(project, "steps=1")
    bench.explore(rewards=[None, None])
    assert bench.ledger.status().state == RUN_STATE_FAILED and "returned None" in bench.ledger.status().detail


def test_a_long_streak_without_signal_warns(project, caplog):
    bench = started(project, "steps=10")
    for step in range(1, 11):
        assert "nothing is being learned" not in caplog.text
        bench.explore(rewards=[1.0, 1.0])
        bench.record(step)
    assert "nothing is being learned" in caplog.text


def test_a_stalled_run_fails_and_names_what_it_waited_for(project):
    bench = started(project)
    bench.explore()
    bench.now += 3601
    bench.ledger.maintain()
    assert bench.ledger.status().state == RUN_STATE_FAILED
    assert "waiting for the trainer to finish step 1" in bench.ledger.status().detail


def test_an_explorers_error_fails_the_run_only_if_it_was_the_last(project):
    bench = started(project)
    bench.claim("a"), bench.claim("b")
    bench.ledger.fail("out of memory", explorer="a")
    assert bench.ledger.status().state == RUN_STATE_RUNNING
    bench.ledger.fail("out of memory", explorer="b")
    assert bench.ledger.status().state == RUN_STATE_FAILED


def test_a_run_does_not_finish_while_a_new_trainer_writes_the_final_model_again(project):
    bench = started(project, "eval.path=test.jsonl")
    bench.train(1, 2)
    bench.ledger.record_final(bench.epoch, 2)
    epoch = bench.ledger.attach_trainer().epoch
    bench.explore()
    assert bench.ledger.status().state == RUN_STATE_RUNNING
    bench.ledger.record_final(epoch, 2)
    assert bench.ledger.status().state == RUN_STATE_FINISHED


@pytest.mark.parametrize(("offset", "tables_at_once"), [(0, {"eval"}), (1, {"eval", "train"})])
def test_when_the_services_take_turns_an_evaluation_comes_before_the_next_step(project, offset, tables_at_once):
    bench = started(project, "eval.path=test.jsonl", f"sync.offset={offset}")
    assert {assignment.table for assignment in bench.claim().assignments} == tables_at_once
    assert not bench.claim().assignments


def test_large_rows_are_claimed_a_few_at_a_time(project):
    project.write_tasks("train.jsonl", [{"question": "q", "page": "x" * (6 << 20)}] * 5)
    bench = started(project, "tasks.per_step=5")
    assert [len(bench.claim().assignments) for _ in range(3)] == [3, 2, 0]


def test_a_task_that_is_lost_again_and_again_is_run_alone(project):
    bench, alone = started(project, "tasks.per_step=1"), []
    for _ in range(4):
        (assignment,) = bench.claim().assignments
        alone.append(assignment.alone)
        bench.ledger.give_back([assignment.lease])
    assert alone == [False, False, False, True]


def test_quick_failures_stop_a_run_only_once_they_outnumber_the_tasks_under_way(project):
    project.write_tasks("train.jsonl", [{"question": str(number)} for number in range(40)])
    bench = started(project, "tasks.per_step=40")
    assignments = bench.claim().assignments
    refusals = [Setback(assignment.lease, "refused", "prompt_too_long").fields() for assignment in assignments]
    bench.send(*refusals[:20])
    assert bench.ledger.status().state == RUN_STATE_RUNNING
    bench.send(refusals[20])
    assert bench.ledger.status().state == RUN_STATE_FAILED
