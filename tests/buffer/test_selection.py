"""Which tasks a step gets, and what held-out tasks report."""

import json
import math
from collections import Counter

import pytest

from support.groups import entry_for, group_of
from support.ledgers import started
from tercet.errors import TercetError
from tercet.records import wire
from tercet_buffer.run.evaluation import at_k
from tercet_buffer.run.tasksets import TaskSets


def task_of(assignment):
    return json.loads(assignment.task_json)["id"]


def filtered(assignment, version=0):
    entry = entry_for(assignment, version, rewards=(1.0, 1.0))
    (group := wire.decode_group(entry[b"group"])).filtered = "no_signal"
    return entry | {b"group": wire.encode_group(group)}


def test_sets_mix_evenly_by_weight_and_each_goes_through_its_own_epochs(project):
    project.write_tasks("third.jsonl", 5)
    sets = [
        {"path": "train.jsonl", "weight": 5},
        {"path": "test.jsonl", "weight": 2},
        {"path": "third.jsonl", "weight": 1},
    ]
    project.set(tasks={"sets": sets, "prompt": "question", "per_step": 8})
    tasks = TaskSets(project.config())
    steps = [[json.loads(tasks.train.as_json(index))["id"] for index in tasks.train_indices(n)] for n in range(1, 121)]
    assert all(
        Counter(name.partition("/")[0] for name in step) == {"train": 5, "test": 2, "third": 1} for step in steps
    )
    assert set(Counter(name for step in steps for name in step).values()) == {75, 80, 24}
    assert [source.prompt for source in project.config().train_sources] == ["question"] * 3


def test_without_weights_an_epoch_has_every_task_once(project):
    project.set(tasks={"sets": [{"path": "train.jsonl"}, {"path": "test.jsonl"}], "per_step": 1, "shuffle": False})
    tasks = TaskSets(project.config("epochs=1"))
    assert sorted(index for step in range(1, tasks.steps + 1) for index in tasks.train_indices(step)) == list(range(11))


def test_difficulty_prefers_tasks_that_are_sometimes_passed_and_survives_restarts(project, tmp_path):
    project.write_tasks("train.jsonl", 12)

    def chosen(restart, run_dir):
        bench, tasks = started(project, "steps=30", "tasks.target_pass_rate=0.5", f"run_dir={run_dir}"), []
        for step in range(1, 31):
            for assignment in (claimed := bench.claim()).assignments:
                passed = (0, 4, 8)[task_of(assignment) % 3]
                bench.send(entry_for(assignment, claimed.weights.step, [1.0] * passed + [0.0] * (8 - passed)))
                tasks.append(task_of(assignment))
            if restart:
                bench.open()
            bench.record(step)
        return tasks

    tasks = chosen(False, tmp_path / "calm")
    assert sum(task % 3 == 1 for task in tasks[20:]) >= 0.8 * 40 and chosen(True, tmp_path / "restarted") == tasks


@pytest.mark.usefixtures("database")
def test_filtered_tasks_are_replaced_until_the_batch_is_full_or_the_refills_are_spent(project):
    bench = started(project, "algorithm={name: dapo, refills: 2}")
    kept, dropped = bench.claim().assignments
    bench.send(entry_for(kept, 0), filtered(dropped))
    bench.open()
    (refill,) = bench.claim().assignments
    assert bench.batch(1) is None and refill.sampling.seed not in (kept.sampling.seed, dropped.sampling.seed)
    bench.send(entry_for(refill, 0), entry_for(dropped, 0))  # the first outcome stands
    assert [group.id for group in bench.batch(1)] == [kept.id, refill.id]

    bench.record(1)
    for _ in range(3):
        assignments = bench.claim().assignments
        assert len(assignments) == 2
        bench.send(*(filtered(assignment, 1) for assignment in assignments))
    assert bench.batch(2) == [] and dict(bench.ledger.status().drops) == {"no_signal": 7}


def test_pass_at_k_is_the_unbiased_estimate_with_its_standard_error():
    figures = at_k([group_of(rewards) for rewards in ([1, 0, 0, 0], [1, 1, 0.5, 0], [0, 0, 0, None])], 4, pass_reward=1)
    assert figures["mean@4"] == pytest.approx((0.25 + 0.625) / 3) and figures["pass@1"] == pytest.approx(0.25)
    assert figures["pass@1_se"] == pytest.approx(0.25 / math.sqrt(3))
    assert figures["pass@2"] == pytest.approx((1 / 2 + 5 / 6) / 3) and (figures["pass@4"], figures["pass@4_se"]) == (
        1,
        0,
    )


@pytest.mark.parametrize("change", ["algorithm.loss=cispo", "model.lora={}", "tasks.limit=5"])
def test_a_run_does_not_resume_as_another_kind_of_run(project, change):
    bench = started(project)
    bench.train(1, 1)
    bench.open(project.config("algorithm.kl_loss=0.1", "optimizer.decay=cosine"))
    with pytest.raises(TercetError, match="cannot resume"):
        bench.open(project.config(change))
