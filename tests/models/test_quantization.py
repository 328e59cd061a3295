"""QLoRA, with the real bitsandbytes."""

import asyncio
import importlib.util
import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from support.adapters import assert_same_policy, distance, own_attention
from support.decoding import gaps_to
from support.learning import batch_of, sampled_group
from support.models import EOS, save_tiny, tiny_model
from tercet.errors import TercetError
from tercet.models import lora
from tercet.models.shape import measure, shape_of
from tercet.models.source import check_start
from tercet.weights import folders
from tercet_explorer.engine.base import Request
from tercet_explorer.engine.pool import make_engine
from tercet_trainer.learner import Learner
from tercet_trainer.policy import load_base

QLORA = ("model.lora={rank: 2}", "model.quantize=nf4")


async def sample(config, version):
    engine = make_engine(config)
    running = asyncio.create_task(engine.run())
    await engine.load(version, 1, EOS)
    await engine.generate(request := Request([2, 3, 4, 5], 4, 12, 1.0, 0))
    running.cancel()
    return request


@pytest.mark.parametrize("name", ["llama", "gpt2", "experts"])
def test_trainer_engine_merged_model_and_users_have_one_policy(project, tmp_path, name):
    base = save_tiny(tmp_path / "base", name)
    config = project.config(f"model.path={base}", *QLORA)
    learner = Learner(config, load_base(config))
    policy, planned = learner.policy, shape_of(config, str(base))
    found = measure(policy.model)
    assert (found.parameters, found.quantized) == (planned.parameters, planned.quantized) and found.quantized
    assert policy.scorer.fast and distance(policy.model, tiny_model(name)) > 0.01
    with own_attention(policy.model) as model:
        batch = batch_of(config, [sampled_group(model, [1, 0, 0, 2])])
    assert learner.step(batch)["actor/logprob_gap"] < 1e-4 < learner.step(batch)["actor/logprob_gap"]

    with folders.writing(tmp_path / "version") as folder:
        lora.save(policy._adapted, folder)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    users = AutoModelForCausalLM.from_pretrained(base, quantization_config=nf4, device_map="cpu")
    for layer in users.modules():
        layer.support_avx512bf16_for_cpu = False  # it would round to bfloat16
    users = peft.PeftModel.from_pretrained(users, tmp_path / "version")
    assert gaps_to(users, [asyncio.run(sample(config, tmp_path / "version"))]).max() < 2e-4

    lora.merge(policy._adapted).to(torch.float32).save_pretrained(tmp_path / "merged")
    assert "quantization_config" not in json.loads((tmp_path / "merged" / "config.json").read_text())
    assert_same_policy(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), users)


def test_what_cannot_be_quantized_is_refused(project, tmp_path, monkeypatch):
    with pytest.raises(TercetError, match="`quantize` needs an adapter"):
        project.config("model.quantize=nf4")
    with pytest.raises(TercetError, match="vLLM would not sample from the same"):
        project.config(*QLORA, "rollout.engine=vllm")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "awq"}}))
    with pytest.raises(TercetError, match="is quantized already"):
        check_start(project.config(*QLORA, f"model.path={tmp_path}"))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(TercetError, match="Install Tercet's `qlora` extra"):
        check_start(project.config(*QLORA))
