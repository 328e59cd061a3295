"""What `tercet check` counts. benchmarks/memory.py compares its figures with real runs."""

import re
from types import SimpleNamespace

import pytest
import torch
import transformers

from step_project import QWEN_1_5B
from support.models import DYNAMIC_ROPE, FAST, PLAIN, save_tiny, tiny_model
from tercet.models.shape import shape_of
from tercet.tools import estimate
from tercet.tools.needs import needs_of
from tercet.weights import shared_memory

PARAMETERS = 1.544e9
LORA = "model.lora={}"


@pytest.fixture
def config_for(project, tmp_path, monkeypatch):
    """Makes the config of a run that trains a model in the shape of Qwen2.5-1.5B."""
    transformers.Qwen2Config(**QWEN_1_5B, dtype="bfloat16").save_pretrained(tmp_path / "qwen")
    monkeypatch.setenv(shared_memory.VARIABLE, str(tmp_path))
    model = f"model={{path: {tmp_path / 'qwen'}, dtype: bfloat16, device: cpu}}"
    return lambda *overrides: project.config(model, "optimizer.micro_batch_tokens=512", *overrides)


@pytest.fixture
def with_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=24e9))


def needs(config, steps=2):
    return needs_of(config, shape_of(config, config.model.path), 100, steps)


def test_the_host_holds_versions_and_a_copy_for_checkpoints_that_fall_due_while_training(config_for, monkeypatch):
    def host(*overrides):
        config = config_for("checkpoint.every=10", *overrides)
        return estimate.peaks_of(config, needs(config, steps=10)).host

    version, usual = 2 * PARAMETERS, host()
    assert host("checkpoint.every=5") - usual == pytest.approx(12 * PARAMETERS, rel=0.01)
    assert host("sync.offset=2") - usual == pytest.approx(2 * version, rel=0.01)
    monkeypatch.setenv(shared_memory.VARIABLE, "")
    assert usual - host() == pytest.approx(2 * version, rel=0.01)


def test_offload_moves_sixteen_bytes_a_parameter_from_the_gpu_to_the_host(config_for, with_a_gpu):
    usual, offloaded = (config_for("model.device=cuda", f"optimizer.offload={is_on}") for is_on in (False, True))
    assert needs(usual).rank - needs(offloaded).rank == pytest.approx(16 * PARAMETERS, rel=0.01)
    assert needs(offloaded).rank_host > 16 * PARAMETERS
    assert any("cuda:0 may need" in warning for warning in estimate.describe(usual, 100, 2)[1])
    assert not any("cuda:0 may need" in warning for warning in estimate.describe(offloaded, 100, 2)[1])


def test_a_shortage_suggests_only_what_is_not_set_and_would_help_there(config_for, with_a_gpu, monkeypatch):
    monkeypatch.setattr(estimate, "_memory_of", lambda device: 1e9)
    warnings = estimate.describe(config_for("model.device=cuda", "optimizer.gradient_checkpointing=true"), 100, 2)[1]
    on_host, on_gpu = warnings[:2]
    assert "trainer.ranks" in on_gpu and "optimizer.offload" in on_gpu and "checkpointing" not in on_gpu
    assert "model.quantize" in on_host and "trainer.ranks" not in on_host and "optimizer.offload" not in on_host


def test_loading_takes_the_whole_model_through_the_host_only_with_one_rank(config_for, with_a_gpu):
    assert needs(config_for("model.device=cuda")).rank_host > 4 * PARAMETERS
    assert needs(config_for("model.device=cuda", "trainer.ranks=4")).rank_host < 2 * PARAMETERS


def test_quantized_layers_count_as_four_and_a_half_bits_a_weight(config_for):
    linear = PARAMETERS - QWEN_1_5B["vocab_size"] * QWEN_1_5B["hidden_size"]
    saved = needs(config_for(LORA)).rank - needs(config_for(LORA, "model.quantize=nf4")).rank
    assert saved == pytest.approx(linear * (16 - 4.5) / 8, rel=0.01)


def test_the_plain_path_counts_the_logits_of_a_whole_reply(config_for, tmp_path):
    def rank(vocabulary):
        sizes = QWEN_1_5B | {"vocab_size": vocabulary, "hidden_size": 48, "logits_scaling": 2.0}
        transformers.GraniteConfig(**sizes, rope_parameters=dict(DYNAMIC_ROPE)).save_pretrained(
            folder := tmp_path / str(vocabulary)
        )
        return needs(config_for(f"model.path={folder}", LORA, "rollout.max_new_tokens=2048")).rank

    reply_logits = 2048 * 261_000 * 2  # in bfloat16
    assert 2 * reply_logits < rank(262_000) - rank(1000) < 4 * reply_logits


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["sync.delta=true"], []),
        (["sync.delta=true", "model.dtype=float32"], ["`sync.delta` is for bfloat16"]),
        (["sync.delta=true", LORA], ["An adapter is float32"]),
        (["optimizer.offload=true"], ["saves memory only on a GPU"]),
    ],
)
def test_a_setting_that_cannot_help_is_warned_of(config_for, model_folder, overrides, expected):
    warnings = estimate.describe(config_for(f"model.path={model_folder}", *overrides), 100, 2)[1]
    assert len(warnings) == len(expected)
    assert all(phrase in warning for phrase, warning in zip(expected, warnings, strict=True))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], "all of them trained"),
        (["model.lora={rank: 1, targets: [q_proj]}"], "frozen, and an adapter of 86,016"),
        (["mode=explore"], "none of them trained"),
    ],
)
def test_the_first_line_says_what_is_trained(config_for, overrides, expected):
    lines = estimate.describe(config_for(*overrides), 100, 2)[0]
    assert lines[0].strip() == f"1,543.7 million parameters, {expected}. Roughly:"


@pytest.mark.parametrize("name", FAST | PLAIN)
def test_the_last_line_says_which_path_the_model_takes_and_what_that_costs(project, tmp_path, name):
    config = project.config(f"model.path={save_tiny(tmp_path / 'model', name)}", "rollout.samples=6")
    lines, _ = estimate.describe(config, prompt=10, steps=2)
    assert ("takes the fast path" if name in FAST else "a prompt is computed 6 times") in lines[-1]


def test_a_frozen_tower_is_not_counted_as_trained(project, tmp_path):
    config = project.config(f"model.path={save_tiny(tmp_path / 'model', 'vision tower')}")
    lines, _ = estimate.describe(config, prompt=10, steps=2)
    total, trained = (int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*\d", lines[0]))
    assert trained == sum(weight.numel() for weight in tiny_model("some windows").parameters()) < total
