"""SFT rows, which the buffer tokenizes itself."""

import shutil

import pytest

from support.groups import entry_for
from support.ledgers import started
from tercet.v1.buffer_pb2 import RUN_STATE_FAILED
from tercet_buffer.db import schema
from tercet_buffer.tokenizing import RowTokenizer

SFT = ("algorithm.name=sft", "tasks.shuffle=false")


@pytest.fixture
def tokenizer_is_saved(project):
    shutil.copytree(project.config().model.path, project.run_dir / "tokenizer")


def tokenize(bench, rows):
    bench.ledger.receive(RowTokenizer(bench.config).outcomes(rows))


def ids(items):
    return [item.id for item in items]


@pytest.mark.usefixtures("tokenizer_is_saved")
def test_rows_are_stored_once_across_a_restart_and_need_no_version(project):
    bench = started(project, *SFT)
    assert not bench.claim().HasField("weights") and not bench.ledger.attach_trainer().needed_versions
    tokenize(bench, bench.ledger.claim_rows(1))
    interrupted = bench.ledger.claim_rows(2)
    bench.let_leases_expire()  # however slow the tokenizer is, the buffer keeps them
    last = bench.ledger.claim_rows(9)
    assert ids(last) == ["2.1"]

    bench.open()
    bench.let_leases_expire()
    again = bench.ledger.claim_rows(9)
    assert ids(again) == ids(interrupted + last)
    tokenize(bench, again)
    assert ids(bench.batch(1) + bench.batch(2)) == ["1.0", "1.1", "2.0", "2.1"] and len(bench.rows(schema.groups)) == 4


@pytest.mark.usefixtures("tokenizer_is_saved")
def test_explorers_only_evaluate_and_rows_wait_for_the_evaluation_of_their_version(project):
    bench = started(project, *SFT, "eval.path=test.jsonl")
    evaluation = bench.claim().assignments
    assert {assignment.table for assignment in evaluation} == {"eval"} and not bench.ledger.claim_rows(9)
    bench.send(*(entry_for(assignment, 0) for assignment in evaluation))
    assert not bench.claim().assignments and len(bench.ledger.claim_rows(9)) == 4


@pytest.mark.usefixtures("tokenizer_is_saved")
def test_bad_rows_are_dropped_by_reason_and_a_run_of_nothing_else_fails(project):
    rows = [
        {"question": "no reply"},
        {"messages": [{"role": "user", "content": "only asked"}]},
        {"question": "a" * 600, "answer": "1"},
        {"question": "a" * 700, "answer": "1"},
    ]
    project.write_tasks("train.jsonl", rows)
    bench = started(project, *SFT)
    tokenize(bench, bench.ledger.claim_rows(9))
    status = bench.ledger.status()
    assert dict(status.drops) == {"bad_task": 1, "bad_prompt": 1, "prompt_too_long": 2}
    assert status.state == RUN_STATE_FAILED and "the model's context is 512" in status.detail


def test_a_buffer_whose_host_lacks_the_tokenizer_leaves_the_rows_to_explorers(project):
    bench = started(project, *SFT)
    assert not bench.ledger.claim_rows(9)
    assert len(bench.claim().assignments) == 4 and bench.record(0).keep == ["versions/0"]


@pytest.mark.usefixtures("tokenizer_is_saved")
@pytest.mark.parametrize("setting", ["tasks.map=rewards.py:score", "model.trust_remote_code=true", "mode=explore"])
def test_rows_go_to_explorers_if_they_need_foreign_code_or_there_is_no_trainer(project, setting):
    bench = started(project, *SFT, setting)
    assert bench.config.samples_tasks and not bench.ledger.claim_rows(9) and len(bench.claim().assignments) == 4
