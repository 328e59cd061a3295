"""LoRA, supervised data, several sets, export and evaluation through the real commands."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.models import plain_logprobs, tiny_model


@pytest.mark.slow
@torch.no_grad()
def test_lora_with_dapo_publishes_only_the_adapter_and_exports_and_evaluates_any_kept_step(project):
    project.write("other.csv", "Held out\nQuestion;Answer\nhello;007\nhi;1\n")
    project.set(
        eval={"sets": [{"path": "test.jsonl"}, {"path": "other.csv"}], "samples": 4, "temperature": 1, "every": 2}
    )
    algorithm = "algorithm={name: dapo, kl_loss: 0.01, kl_penalty: 0.01}"
    project.run(
        algorithm, "model.lora={rank: 4}", "steps=4", "checkpoint.every=2", "rollout.samples=2", "tasks.pass_reward=0.1"
    )
    lines, rows = project.metrics(), project.dump()
    assert lines[1]["actor/kl"] == lines[1]["advantage/kl"] == 0 < lines[4]["actor/kl"]
    assert all(line["actor/logprob_gap"] < 1e-4 and line["rollout/groups"] == 2 for line in lines[1:])
    assert any(line["rollout/dropped"] for line in lines[1:]) and not any("hello" in row["prompt"] for row in rows)
    assert lines[4]["eval/other/samples"] == 8 and lines[4]["eval/pass@4"] >= lines[4]["eval/pass@1"] > 0
    assert {path.name for path in project.run_dir.glob("versions/*/*.safetensors")} == {"adapter_model.safetensors"}

    project.tercet("export", "run", "merged", "--step", "2", "--merge")
    merged = AutoModelForCausalLM.from_pretrained(project.folder / "merged")
    assert (
        not any("lora" in name for name in merged.state_dict())
        and AutoTokenizer.from_pretrained(project.folder / "merged").chat_template
    )
    row = next(row for row in rows if row["version"] == 2)
    sampled = torch.tensor(row["logprobs"][1:])[mask := torch.tensor(row["mask"][1:]) == 1]
    torch.testing.assert_close(plain_logprobs(merged, row["tokens"])[mask], sampled, atol=1e-4, rtol=0)
    assert not torch.allclose(plain_logprobs(tiny_model(), row["tokens"])[mask], sampled, atol=1e-2)
    assert any("lora" in name for name in AutoModelForCausalLM.from_pretrained(project.run_dir / "final").state_dict())
    assert "already exists" in project.tercet("export", "run", "merged", code=2)
    assert "keeps the steps 2, 4, not 1" in project.tercet("eval", "run", "--step", "1", code=2)

    figures = json.loads(project.tercet("eval", "run", "--step", "2", "--json").splitlines()[0])
    scores = [key for key in lines[2] if "@" in key]
    assert [figures[key] for key in scores] == pytest.approx([lines[2][key] for key in scores]) and len(scores) == 24
    assert project.metrics() == lines and not list(project.run_dir.glob(".eval*"))


def test_sft_reads_a_csv_in_the_buffer_with_no_explorer_or_worker_and_drops_what_is_too_long(project):
    project.write("train.csv", "question,response\n" + "what is 3 + 4?,007\n" * 7 + "a" * 600 + ",1\n")
    project.set(rewards=[], algorithm={"name": "sft"}, tasks={"path": "train.csv", "prompt": "question", "per_step": 4})
    project.set(eval={"path": "train.csv", "every": 8})
    assert "demonstration: 4 tokens, mask 1\n    | 007</s>" in project.tercet("check", "config.yaml")
    output = project.run("epochs=10")
    before, *lines = project.metrics()
    assert (
        len(lines) == 20 and lines[-1]["actor/loss"] < lines[0]["actor/loss"] / 4 and "10 (prompt_too_long)" in output
    )
    assert {(row["completion"], row["role"]) for row in project.dump()} == {("007", "demonstration")}
    assert {log.stem for log in project.run_dir.glob("logs/*.log")} == {"redis", "buffer", "trainer"}
    status = project.status()
    assert status["version"] == 20 and status["held_out"]["eval/loss"] == lines[-1]["eval/loss"]
    assert [line["step"] for line in lines if "eval/loss" in line] == [8, 16, 20]
    assert before["eval/loss"] == pytest.approx(lines[0]["actor/loss"], abs=1e-4)  # the rows are all alike
    assert f"step  0/20  held-out loss {before['eval/loss']:.3f}  1 of 8 rows dropped" in output
    assert f"Held-out loss: {before['eval/loss']:.3f} before, {lines[-1]['eval/loss']:.3f} after." in output


@pytest.mark.slow
def test_dpo_learns_its_pairs(project):
    project.write_tasks(
        "train.jsonl", [{"question": f"{n} + 1?", "chosen": str(n + 1), "rejected": "no"} for n in range(8)]
    )
    project.set(rewards=[], algorithm={"name": "dpo"})
    project.run("steps=8")
    first, *_, last = project.metrics()
    assert (
        first["actor/loss"] == pytest.approx(0.6931, abs=1e-4)
        and last["actor/loss"] < 0.5
        and last["actor/accuracy"] == 1
    )


@pytest.mark.slow
def test_rl_mixes_with_demonstrations_and_a_config_is_evaluated_as_it_stands(project):
    project.write_tasks("shown.jsonl", [{"question": "hi", "completion": "123"}])
    sets = [{"path": "train.jsonl", "weight": 3}, {"path": "shown.jsonl", "weight": 1, "demonstrations": True}]
    project.set(
        algorithm={"name": "mix"},
        tasks={"sets": sets, "prompt": "question", "per_step": 4},
        eval={"path": "test.jsonl"},
    )
    project.run("steps=4", "sync.mode=async")
    lines = project.metrics()
    imitated = [line["actor/sft_loss"] for line in lines if "actor/sft_loss" in line]
    assert imitated[-1] < imitated[0] and all(line["rollout/unscored"] == 0 for line in lines[1:])
    assert f"mean@1     {lines[0]['eval/reward']:.3f} ± " in project.tercet("eval", "config.yaml")


@pytest.mark.slow
def test_distillation_needs_no_rewards_and_ppo_no_groups(project, tmp_path):
    from support.models import save_tiny

    tiny_model(seed=1).save_pretrained(teacher := save_tiny(tmp_path / "teacher"))
    project.run("rewards=[]", f"algorithm={{name: distill, teacher: {teacher}}}", "steps=12", "rollout.samples=16")
    gaps = [line["advantage/teacher_kl"] for line in project.metrics()]
    assert sum(gaps[-3:]) < sum(gaps[:3])
    untrained = "monitor.mute=[truncated]"  # a random model seldom ends its reply
    assert "warning" not in project.run("algorithm.name=ppo", "rollout.samples=1", "steps=12", "run_dir=ppo", untrained)
