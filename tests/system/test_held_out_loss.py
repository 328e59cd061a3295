"""The held-out loss of SFT and DPO through the real commands."""

import json
import os
import signal

import pytest

PAIRS = [{"question": f"{n} + 1?", "chosen": str(n + 1), "rejected": "no"} for n in range(8)]
MAP = """
def reply(row):
    if row["answer"] == "3":
        raise ValueError("not this one")
    return {"completion": "It is " + row["answer"]}
"""


@pytest.mark.slow
def test_two_ranks_that_are_killed_record_each_loss_once_and_train_as_without_eval(project):
    project.write_tasks("train.jsonl", PAIRS[:5])
    project.write_tasks("test.jsonl", PAIRS[5:])
    project.set(rewards=[], algorithm="dpo", deterministic=True, steps=18, trainer={"ranks": 2})
    project.run("model.lora={rank: 2}", "run_dir=unevaluated")
    launcher = project.start("model.lora={rank: 2}", "eval={path: test.jsonl, every: 4}")
    project.wait_for_step(4)
    os.kill(project.services("trainer")[0]["pid"], signal.SIGKILL)
    output = project.finish(launcher)

    evaluated = [line for line in project.metrics() if "eval/loss" in line]
    assert [line["step"] for line in evaluated] == [*range(0, 18, 4), 18] and "has been started again" in output
    assert "Held-out loss: 0.693 before" in output and "Held-out accuracy: " in output
    adapters = [project.folder / run / "final/adapter_model.safetensors" for run in ("run", "unevaluated")]
    assert adapters[0].read_bytes() == adapters[1].read_bytes()
    alone = json.loads(project.tercet("eval", "run", "--json").splitlines()[0])
    for key in ("eval/loss", "eval/margin", "eval/accuracy"):
        assert alone[key] == pytest.approx(evaluated[-1][key], abs=1e-4)


@pytest.mark.slow
def test_with_rewards_an_evaluation_has_both_scores_and_a_run_that_learns_nothing_says_so(project):
    project.write("maps.py", MAP)
    project.set(algorithm="sft", eval={"path": "test.jsonl"})
    output = project.run("tasks.map=maps.py:reply", "optimizer.lr=0")
    assert "Held-out reward: " in output and "Held-out loss: " in output and "1 of 3 rows dropped" in output
    last = project.metrics()[-1]
    assert last["eval/samples"] == last["eval/rows"] == 2 and last["eval/loss_tokens"] == 2 * len("It is 1.")
    assert output.splitlines()[-1].startswith("warning: Nothing was learned") and "trained model" not in output
