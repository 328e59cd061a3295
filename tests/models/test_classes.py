"""What goes in comes out: a checkpoint's class, its towers, and the tensors that transformers does not load."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from support.adapters import assert_same_policy, distance, own_attention, save_adapter
from support.learning import batch_of, sampled_group, write_checkpoint
from support.models import save_tiny, tiny_model
from support.towers import WITH_TOWERS, save_with_tower
from tercet.errors import TercetError
from tercet.models import lora
from tercet.models.loading import layers_of, load_model, towers_of
from tercet.models.shape import shape_of
from tercet.models.source import check_start
from tercet.weights import unused
from tercet.weights.names import Receiver
from tercet_trainer.learner import Learner
from tercet_trainer.policy import load_base
from tercet_trainer.state import checkpoints, export

DECAY = "optimizer.weight_decay=0.5"


def trained(config, model=None):
    """A policy after one step."""
    learner = Learner(config, model or load_base(config))
    with own_attention(learner.policy.model) as model:
        batch = batch_of(config, [sampled_group(model, [1, 0], lengths=(3, 20))])
    learner.step(batch)
    return learner.policy


def export_checkpoint(config, policy, out, *, merge=False, dtype=torch.float32):
    checkpoint = write_checkpoint(policy, 1, config.run_dir / "checkpoints" / "step-000001.epoch-1")
    export._save(config, export._from_checkpoint(config, checkpoint), export.Target(out, merge, dtype))
    return out


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def add_tensors(folder, tensors):
    save_file(tensors_in(folder) | tensors, folder / "model.safetensors", metadata={"format": "pt"})


def assert_is_of_the_same_kind(folder, base):
    """It has the original's class, names and towers, and another language model."""
    found, original = (AutoModelForImageTextToText.from_pretrained(path) for path in (folder, base))
    assert AutoConfig.from_pretrained(folder).architectures == [type(original).__name__]
    assert tensors_in(folder).keys() == tensors_in(base).keys()
    assert towers_of(original)
    for name, tower in towers_of(original).items():
        torch.testing.assert_close(found.get_submodule(name).state_dict(), tower.state_dict(), rtol=0, atol=0)
    assert distance(found, original) > 1e-3
    return found


@pytest.mark.parametrize("kind", WITH_TOWERS)
def test_versions_and_exports_keep_the_class_and_the_towers(project, tmp_path, kind):
    base = save_with_tower(tmp_path / "base", kind)
    config = project.config(f"model.path={base}", DECAY)
    policy = trained(config)
    assert len(layers_of(policy.model)) == policy.model.config.get_text_config().num_hidden_layers
    in_towers = sum(weight.numel() for tower in towers_of(policy.model).values() for weight in tower.parameters())
    masters = sum(tensor.numel() for name, tensor in policy.optimizer.state().items() if name.startswith("model."))
    assert masters == shape_of(config, str(base)).trained == policy.model.num_parameters() - in_towers

    policy.saved.write(version := tmp_path / "version")
    assert_same_policy(assert_is_of_the_same_kind(version, base), policy.model)
    exported = export_checkpoint(config, policy, tmp_path / "export")
    assert_same_policy(assert_is_of_the_same_kind(exported, base), policy.model)
    assert Receiver(load_model(config, exported, torch.float32)).fits(tensors_in(version))


@pytest.mark.parametrize("kind", ["qwen3_5_moe", "mistral3"])
def test_an_adapter_attaches_to_the_original_and_merges_into_its_class(project, tmp_path, kind):
    base = save_with_tower(tmp_path / "base", kind)
    config = project.config(f"model.path={base}", "model.lora={rank: 2}")
    policy = trained(config)
    policy.saved.write(adapter := tmp_path / "adapter")
    attached = peft.PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), adapter)
    assert_same_policy(attached, policy.model)
    assert_same_policy(AutoModelForImageTextToText.from_pretrained(adapter), policy.model)
    merged = export_checkpoint(config, policy, tmp_path / "merged", merge=True)
    assert_same_policy(assert_is_of_the_same_kind(merged, base), policy.model)


def test_qlora_leaves_the_tower_as_it_is(project, tmp_path):
    base = save_with_tower(tmp_path / "base", "gemma3")
    config = project.config(f"model.path={base}", "model.lora={rank: 2}", "model.quantize=nf4", "model.dtype=float32")
    policy = trained(config)
    merged = export_checkpoint(config, policy, tmp_path / "merged", merge=True)
    assert_same_policy(assert_is_of_the_same_kind(merged, base), policy.model)


def test_a_frozen_tower_computes_and_is_saved_in_the_language_models_type(project, tmp_path):
    config = project.config(f"model.path={save_with_tower(tmp_path / 'base', 'gemma3')}", "model.dtype=bfloat16")
    policy = Learner(config, load_base(config)).policy
    assert {weight.dtype for weight in policy.model.parameters()} == {torch.bfloat16}
    policy.saved.write(tmp_path / "version")
    for folder in (tmp_path / "version", export_checkpoint(config, policy, tmp_path / "half", dtype=torch.bfloat16)):
        loaded = AutoModelForImageTextToText.from_pretrained(folder)
        assert {weight.dtype for weight in loaded.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("adapter", ["null", "{}"])
def test_a_tower_that_is_not_frozen_is_trained(project, tmp_path, adapter):
    base = save_with_tower(tmp_path / "base", "qwen3_5")
    config = project.config(f"model.path={base}", "model.freeze_vision=false", f"model.lora={adapter}")
    assert any(".visual." in name for name in Learner(config, load_base(config)).policy.optimizer.state())


def test_tensors_that_the_class_skips_are_carried_over_but_not_a_tied_copy(project, tmp_path):
    base = save_with_tower(tmp_path / "base", "qwen3_5")
    description = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(description | {"tie_word_embeddings": True}))
    embeddings = tensors_in(base)["model.language_model.embed_tokens.weight"]
    add_tensors(base, {"mtp.fc.weight": torch.ones(2, 3), "lm_head.weight": embeddings.clone()})
    config = project.config(f"model.path={base}")
    policy = trained(config)
    policy.saved.write(final := tmp_path / "final")
    unused.carry_over(config, final)
    for folder in (final, export_checkpoint(config, policy, tmp_path / "export")):
        listed = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        assert listed.keys() == tensors_in(folder).keys() == tensors_in(base).keys() - {"lm_head.weight"}
        assert torch.equal(load_file(folder / listed["mtp.fc.weight"])["mtp.fc.weight"], torch.ones(2, 3))
        assert_same_policy(AutoModelForImageTextToText.from_pretrained(folder), policy.model)


@pytest.mark.parametrize(("kind", "adapter"), [("qwen3_5", "null"), ("qwen3_5", "{}"), ("gemma3", "null")])
def test_a_run_from_before_towers_were_kept_resumes_and_exports(project, tmp_path, kind, adapter):
    base = save_with_tower(tmp_path / "base", kind)
    config = project.config(f"model.path={base}", f"model.lora={adapter}", DECAY)
    before = trained(config, AutoModelForCausalLM.from_pretrained(base))
    exported = export_checkpoint(config, before, tmp_path / "export", merge=True)
    assert_same_policy(AutoModelForCausalLM.from_pretrained(exported), before.model)

    resumed = Learner(config, load_base(config)).policy
    checkpoints.load(resumed, next((config.run_dir / "checkpoints").iterdir()))
    torch.testing.assert_close(resumed.optimizer.state(), before.optimizer.state(), rtol=0, atol=0)


def test_an_adapter_that_was_made_without_the_tower_still_attaches(project, tmp_path):
    base = save_with_tower(tmp_path / "base", "qwen3_5")
    adapter = save_adapter(tmp_path / "adapter", base)
    expected = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    assert_same_policy(load_base(project.config(f"model.path={adapter}")), expected)
    in_an_engine = load_model(project.config(f"model.path={base}"), base, torch.float32, for_adapter=adapter)
    assert_same_policy(lora.load_adapter(in_an_engine, adapter), expected)


def test_missing_weights_are_named_and_a_checkpoint_without_most_is_refused(project, tmp_path, caplog):
    base = save_tiny(tmp_path / "base", "qwen3")
    config, tensors = project.config(f"model.path={base}"), tensors_in(base)
    head = {"lm_head.weight": tensors.pop("lm_head.weight").clone()}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, base / "model.safetensors")
    load_base(config)
    assert "lacks 1 of the weights of Qwen3ForCausalLM, such as lm_head.weight" in caplog.text
    save_file(head, base / "model.safetensors")
    with pytest.raises(TercetError, match=f"lacks {len(tensors)} of the weights"):
        load_base(config)


def mark_as_quantized(folder, **settings):
    description = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(description | {"quantization_config": settings}))


def store_in_fp8(folder):
    """Returns the weights that the stored ones stand for."""
    tensors, plain = tensors_in(save_tiny(folder, "qwen3")), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        rows, columns = tensors[name].shape
        tensors[name] = (tensors[name] * 4).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full((rows // 16, columns // 16), 0.25)
        plain[name] = tensors[name].float() / 4
    save_file(tensors, folder / "model.safetensors")
    mark_as_quantized(folder, quant_method="fp8", weight_block_size=[16, 16])
    return plain


def store_in_mxfp4(folder):
    """Returns the weights that the stored ones stand for."""
    tensors, plain = tensors_in(save_tiny(folder, "gpt-oss")), {}
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        # Each byte holds 0.5 and -1, and the scale is 2 ** (124 - 127).
        tensors[f"{name}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0xA1, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 124, dtype=torch.uint8)
        plain[name] = torch.tensor([0.5, -1.0]).repeat(inputs // 2)[None, :, None].expand(experts, -1, outputs) / 8
    save_file(tensors, folder / "model.safetensors")
    mark_as_quantized(folder, quant_method="mxfp4")
    return plain


@pytest.mark.parametrize("store", [store_in_fp8, store_in_mxfp4])
def test_a_checkpoint_in_fp8_or_mxfp4_trains_as_a_plain_one(project, tmp_path, store):
    plain = store(tmp_path / "base")
    config = project.config(f"model.path={tmp_path / 'base'}")
    check_start(config)
    model = load_base(config)
    torch.testing.assert_close({name: model.get_parameter(name).data for name in plain}, plain)
    policy = trained(config, model)
    assert not any(torch.equal(model.get_parameter(name), weight) for name, weight in plain.items())
    policy.saved.write(tmp_path / "version")
    for folder in (tmp_path / "version", export_checkpoint(config, policy, tmp_path / "export")):
        assert "quantization_config" not in (folder / "config.json").read_text()
        assert_same_policy(AutoModelForCausalLM.from_pretrained(folder), policy.model)


def test_weights_that_stay_quantized_cannot_be_trained(project, tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    mark_as_quantized(tmp_path / "base", quant_method="gptq", bits=4)
    with pytest.raises(TercetError, match="quantized with gptq, so its weights cannot be trained"):
        check_start(project.config(f"model.path={tmp_path / 'base'}"))
