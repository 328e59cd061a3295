"""QLoRA, an offloaded optimiser, and a run that starts from another's adapter, through the real commands."""

import json
import os
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.models import plain_logprobs
from support.projects import start_gated


def assert_sampled(model, row):
    """The model gives a dumped row the log-probabilities that it was sampled with."""
    mask = torch.tensor(row["mask"][1:]) == 1
    sampled = torch.tensor(row["logprobs"][1:])[mask]
    with torch.no_grad():
        torch.testing.assert_close(plain_logprobs(model, row["tokens"])[mask], sampled, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_quantized_offloaded_run_survives_a_kill_exports_and_starts_the_next_run(project):
    adapter = {"lora": {"rank": 4, "targets": ["q_proj", "down_proj", "lm_head"]}, "quantize": "nf4"}
    project.set(model=project.settings["model"] | adapter, optimizer={"lr": 0.01, "offload": True})
    launcher = start_gated(project, 4, "steps=5", "checkpoint.every=2")
    os.kill(project.services("trainer")[0]["pid"], signal.SIGKILL)
    project.write("gate", "99")
    assert project.finish(launcher).count("has been started again") == 1
    assert [line["step"] for line in project.metrics()] == [1, 2, 3, 4, 5]
    assert max(line["actor/logprob_gap"] for line in project.metrics()) < 1e-4
    assert "cannot resume with another `model.quantize`" in project.run("steps=6", "model.quantize=null", code=2)

    export = project.launch("export", "run", "merged", "--step", "4", "--merge")
    project.run("model.path=run/final", "run_dir=next", "steps=1", "algorithm.kl_loss=0.1")
    first_step = json.loads((project.folder / "next" / "metrics.jsonl").read_text())
    assert first_step["actor/logprob_gap"] < 1e-4 and first_step["actor/kl"] == pytest.approx(0, abs=1e-7)

    project.finish(export)
    row = next(row for row in project.dump() if row["version"] == 4)
    assert_sampled(AutoModelForCausalLM.from_pretrained(project.folder / "merged"), row)
