"""What an adapter reaches, and runs that start from one."""

import json

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support.adapters import as_users_load, assert_same_policy, distance, own_attention, save_adapter
from support.learning import batch_of, sampled_group
from support.models import save_tiny, tiny_model
from tercet.config.model import LoraConfig
from tercet.errors import TercetError
from tercet.models import lora
from tercet.models.loading import load_model
from tercet.models.shape import shape_of
from tercet.models.source import check_start, model_limits
from tercet_trainer.learner import Learner
from tercet_trainer.policy import load_base


def trained(config):
    """A learner after two steps, and the metrics of each."""
    learner = Learner(config, load_base(config))
    with own_attention(learner.policy.model) as model:
        batch = batch_of(config, [sampled_group(model, [1, 0, 2], lengths=(1, 3, 20))])
    return learner, [learner.step(batch), learner.step(batch)]


def adapted_names(model):
    return {name for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize(
    ("name", "targets", "reached"),
    [
        ("llama", ["q_proj", "lm_head"], "lm_head"),
        ("llama", ["embed_tokens"], "embed_tokens"),
        ("some windows", ["embed_tokens", "lm_head"], "embed_tokens"),
        ("gpt2", ["c_attn", "wte"], "wte"),
        ("experts", [], "experts"),
        ("experts", ["gate_proj", "up_proj"], "experts"),
        ("gpt-oss", [], "experts"),
        ("gpt-oss", ["q_proj", "down_proj"], "experts"),
        ("hybrid experts", [], "mlp.experts"),
        ("hybrid experts", ["experts"], "mlp.experts"),
        ("vision tower", [], "language_model"),
        ("vision tower", ["q_proj", "lm_head"], "language_model"),
    ],
)
def test_a_target_trains_loads_and_merges(project, tmp_path, name, targets, reached):
    base = save_tiny(tmp_path / "base", name)
    config = project.config(f"model.path={base}", f"model.lora={{rank: 2, targets: {targets}}}")
    policy = trained(config)[0].policy
    names = adapted_names(policy.model)
    assert any(reached in name for name in names) and not any("vision" in name for name in names)
    assert all(policy.model.get_parameter(name).any() for name in names)  # half of them began as zeros
    assert distance(policy.model, tiny_model(name)) > 0.01

    lora.save(policy._adapted, tmp_path / "final")
    assert (tmp_path / "final" / "adapter_model.safetensors").stat().st_size < 40_000
    expected = lora.load_adapter(load_model(config, base, torch.float32), tmp_path / "final")
    assert_same_policy(as_users_load(tmp_path / "final"), expected)
    assert_same_policy(AutoModelForCausalLM.from_pretrained(tmp_path / "final"), expected)
    lora.merge(policy._adapted).save_pretrained(tmp_path / "merged")
    assert_same_policy(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), expected)


@pytest.mark.parametrize("targets", [["q_proj", "v_prj"], ["input_layernorm"], ["fc1"]])
def test_a_target_that_would_adapt_nothing_is_refused(targets):
    with pytest.raises(TercetError, match=f"no linear layer, embedding or experts called '{targets[-1]}'.*v_proj"):
        lora.add_adapter(tiny_model("vision tower"), LoraConfig(targets=targets))


@pytest.mark.parametrize("name", ["vision tower", "gpt-oss"])
def test_a_run_keeps_the_kind_of_adapter_that_it_began_with(project, tmp_path, name):
    config = project.config(f"model.path={save_tiny(tmp_path / 'base', name)}", "model.lora={}")

    def names_at_start():
        return adapted_names(Learner(config, load_base(config)).policy.model)

    config.run_dir.mkdir()
    own = names_at_start()
    (config.run_dir / "checkpoints" / "step-000001.epoch-1").mkdir(parents=True)
    assert names_at_start() == own

    (config.run_dir / "lora_targets.json").unlink()  # as in a run of release 76486df
    released = peft.get_peft_model(tiny_model(name), peft.LoraConfig(target_modules="all-linear"))
    assert names_at_start() == names_at_start() == adapted_names(released.get_base_model()) != own


def test_saving_an_adapter_asks_the_hub_nothing(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        peft.utils.save_and_load, "check_file_exists_on_hf_hub", lambda *question: asked.append(question)
    )
    model = tiny_model()
    model.name_or_path = "someone/model"
    lora.save(lora.add_adapter(model, LoraConfig()), tmp_path)
    assert not asked and lora.is_adapter(tmp_path)


@pytest.mark.parametrize(
    ("name", "first", "second", "rank"),
    [
        ("llama", {}, "{rank: 4}", 4),
        ("llama", {"targets": ["q_proj"]}, "{rank: 8, alpha: 3}", 8),
        ("llama", {"targets": ["embed_tokens", "lm_head"]}, "{rank: 2, targets: [v_proj]}", 4),
        ("experts", {}, "{rank: 4}", 4),
        ("experts", {}, "{rank: 2, targets: [q_proj]}", 8),
        ("gpt-oss", {}, "{rank: 6}", 6),
    ],
)
def test_an_adapter_goes_on_from_the_one_before_and_holds_both(project, tmp_path, name, first, second, rank):
    base = save_tiny(tmp_path / "base", name)
    start = save_adapter(tmp_path / "0", base, **first)
    for final in (tmp_path / "1", tmp_path / "2"):
        config = project.config(f"model.path={start}", f"model.lora={second}", "algorithm.kl_loss=0.1")
        check_start(config)
        assert_same_policy(Learner(config, load_base(config)).policy.model, before := as_users_load(start))
        learner, metrics = trained(config)
        assert metrics[0]["actor/kl"] == pytest.approx(0, abs=1e-7) and metrics[1]["actor/kl"] > 1e-5
        assert shape_of(config, str(start)).trained == learner.policy._adapted.get_nb_trainable_parameters()[0]

        lora.save(learner.policy._adapted, final)
        settings = json.loads((final / "adapter_config.json").read_text())
        assert (settings["base_model_name_or_path"], settings["r"]) == (str(base), rank)
        in_an_engine = lora.load_adapter(load_model(config, start, torch.float32), final)
        assert_same_policy(as_users_load(final), in_an_engine)
        assert_same_policy(lora.merge(learner.policy._adapted), in_an_engine)
        assert distance(in_an_engine, before) > 0.01
        start = final


def test_a_full_run_a_teacher_and_an_evaluation_start_from_an_adapter(project, tmp_path, model_folder):
    start = save_adapter(tmp_path / "final", model_folder, targets=["q_proj", "lm_head"])
    config, expected = project.config(f"model.path={start}"), as_users_load(start)
    assert model_limits(config.model).context == 512 and distance(expected, tiny_model()) > 0.01
    load_base(config).save_pretrained(tmp_path / "whole")
    assert_same_policy(AutoModelForCausalLM.from_pretrained(tmp_path / "whole"), expected)
    assert all(weight.requires_grad for weight in load_base(config).parameters())
    assert_same_policy(load_model(project.config(), start, torch.float32), expected)
    assert_same_policy(load_base(project.config(f"model.path={start}", "mode=explore")), expected)


@pytest.mark.parametrize(
    ("change", "overrides", "cause"),
    [
        ({"base_model_name_or_path": "/moved/away"}, [], "the base model that .* names: the folder /moved/away does"),
        ({"base_model_name_or_path": None}, [], "names no model"),
        ({"use_dora": True}, [], "not a plain LoRA adapter: it has `use_dora`"),
        ({"init_lora_weights": "pissa"}, [], "it has `init_lora_weights: pissa`"),
        ({}, ["rollout.engine=vllm"], "a vLLM engine starts from a whole model.*--merge"),
    ],
)
def test_an_adapter_that_cannot_be_started_from_is_refused(project, tmp_path, model_folder, change, overrides, cause):
    file = save_adapter(tmp_path / "final", model_folder) / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(TercetError, match=cause):
        check_start(project.config(f"model.path={file.parent}", *overrides))


@pytest.mark.parametrize("change", [{"intermediate_size": 8}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}])
def test_an_adapter_whose_base_has_become_another_model_is_refused(project, tmp_path, change):
    start = save_adapter(tmp_path / "final", save_tiny(tmp_path / "base"), targets=["up_proj"])
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path / "base", **change)).save_pretrained(
        tmp_path / "base"
    )
    with pytest.raises(TercetError, match="does not fit"):
        shape_of(project.config(f"model.path={start}"), str(start))
