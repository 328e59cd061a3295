import pytest
import torch
import transformers

from support.projects import ROOT
from tercet.net.service import lasting_cause
from tercet.tools import estimate


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.sample=4", "Did you mean 'samples'?"),
        ("tasks.path=trian.jsonl", "Did you mean 'train.jsonl'?"),
        ("tasks.path=empty.jsonl", "holds no tasks"),
        ("tasks.prompt=questoin", "train.jsonl, line 1: there is no column 'questoin'"),
        ("model.path=./nowhere", "does not exist"),
        ("model.path=org/not-cached", "the Hugging Face Hub did not supply it"),
        ("rewards.0.fn=rewards.py:scores", "Did you mean 'score'?"),
        ("rewards.0.fn=needs.py:score", "No module named 'not_installed'"),
    ],
)
@pytest.mark.parametrize("command", ["run", "check"])
def test_bad_input_gives_one_message_before_anything_starts(project, monkeypatch, command, override, message):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    project.write("empty.jsonl", "")
    project.write("needs.py", "import not_installed")
    output = project.tercet(command, "config.yaml", override, code=2)
    assert output.startswith("error: ") and message in output and "Traceback" not in output
    assert not (project.run_dir / "logs").exists()


def test_check_shows_prompts_masks_and_the_gold_answers_reward(project):
    project.write_tasks("train.jsonl", [{"question": "what is 2 + 2?", "answer": "2 + 2 is 4\n#### 4"}])
    output = project.tercet("check", "config.yaml", "rewards=[math]")
    assert "tokens, mask 0\n    | <s><user>what is 2 + 2?</s><assistant>" in output and "mask 1" in output
    assert "reward for that reply: 1.0 (math 1.0)" in output and "warning" not in output
    assert not project.run_dir.exists()


def test_check_warns_of_a_failing_gold_answer_and_of_long_prompts(project):
    project.write_tasks("train.jsonl", [{"question": "a" * 600, "answer": "no number at all"}])
    output = project.tercet("check", "config.yaml", "rewards=[math]")
    assert "warning: the gold answer fails the reward 'math'" in output
    assert "of the model's 512 positions" in output


def test_check_estimates_memory_and_disk_and_says_what_to_change(project, tmp_path):
    def needs(*overrides):
        config = project.config(f"model.path={tmp_path}", "model.dtype=bfloat16", "steps=100", *overrides)
        return estimate.needs_of(config, estimate.shape_of(config, config.model.path), 100, 100)

    transformers.LlamaConfig().save_pretrained(tmp_path)  # 6.7 billion parameters
    assert 120e9 < needs().rank < 145e9 and 3 * 80e9 < needs().disk < 4 * 80e9
    assert 13e9 < needs("model.lora={}", "optimizer.gradient_checkpointing=true").rank < 17e9
    assert needs("trainer.ranks=8").rank < 30e9 and needs("algorithm.kl_loss=0.1").rank > needs().rank + 13e9
    lines, warnings = estimate.describe(project.config(f"model.path={tmp_path}", "rollout.engines=64"), 100, 1)
    assert "6,738.4 million" in lines[0] and "`model.lora`" in warnings[0]
    with pytest.raises(RuntimeError) as failure:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert "`optimizer.micro_batch_tokens`" in lasting_cause(failure.value)


def test_init_writes_the_starter_and_never_overwrites(project):
    project.tercet("init", "new")
    for file in (project.folder / "new").iterdir():
        assert file.read_bytes() == (ROOT / "examples" / "addition" / file.name).read_bytes()
    assert "The project is valid. " in project.tercet(
        "check", "new/config.yaml", f"model.path={project.settings['model']['path']}"
    )
    assert "already has config.yaml" in project.tercet("init", "new", code=2)


def test_dump_refuses_a_folder_that_is_not_a_run(project):
    assert "is not a run folder" in project.tercet("dump", ".", code=2)
