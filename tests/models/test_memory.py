"""What `auto` comes to. A GPU is only a total and a free number of bytes here."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from step_project import QWEN_1_5B
from tercet.models import memory
from tercet.models.shape import shape_of

GPU = torch.device("cuda:0")


@pytest.fixture
def plan(project, tmp_path, monkeypatch):
    """Returns the engine's sizes, the micro-batch, and the bytes that both would take with their weights."""
    transformers.Qwen2Config(**QWEN_1_5B).save_pretrained(tmp_path)

    def plan(total, *overrides, free=None):
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=total))
        monkeypatch.setattr(memory, "free_bytes", lambda _: free or total)
        config = project.config(f"model={{path: {tmp_path}, dtype: bfloat16}}", *overrides)
        shape = shape_of(config, config.model.path)
        engine, tokens = memory.engine_sizes(config, shape, GPU), memory.micro_batch_tokens(config, shape, GPU)
        used = memory.rank_weight_bytes(config, shape) + tokens * memory.activation_bytes(config, shape)
        return engine, tokens, used + config.rollout.engines * 2 * (shape.parameters + engine.slots * shape.cached)

    return plan


@pytest.mark.parametrize(
    ("total", "overrides"),
    [(85e9, []), (85e9, ["rollout.engines=3"]), (150e9, ["algorithm.kl_loss=0.1"]), (25e9, ["model.lora={}"])],
)
def test_a_shared_gpu_is_mostly_used_and_never_overfilled(plan, total, overrides):
    engine, tokens, used = plan(total, *overrides)
    assert 0.6 * total < used < 0.9 * total
    assert engine.rows >= 128 and engine.longest == 32_768 and tokens >= 2000


def test_a_gpu_of_its_own_gives_a_service_more_and_another_program_leaves_it_less(plan):
    shared_engine, shared_tokens, _ = plan(85e9)
    assert plan(85e9, "trainer.devices=[cuda:1]")[0].slots > 4 * shared_engine.slots
    assert plan(85e9, "rollout.devices=[cuda:1]")[1] > 1.5 * shared_tokens
    engine, tokens, _ = plan(85e9, free=4e9)
    assert engine.slots * 28_672 < 2e9 and tokens < 1100


def test_sizes_that_are_set_are_kept(plan):
    engine, tokens, _ = plan(85e9, "rollout.max_sequences=7", "optimizer.micro_batch_tokens=99999")
    assert (engine.rows, tokens) == (7, 99999) and engine.slots == 7 * 32_768


def test_a_huge_max_sequences_does_not_size_the_tables(project):
    config = project.config("rollout.max_sequences=1000000")
    assert memory.engine_sizes(config, shape_of(config, config.model.path), torch.device("cpu")).rows == 4096


def test_a_deterministic_run_does_not_depend_on_free_memory(project, monkeypatch):
    def sizes(*overrides):
        config, cpu = project.config(*overrides), torch.device("cpu")
        shape = shape_of(config, config.model.path)
        return memory.engine_sizes(config, shape, cpu), memory.micro_batch_tokens(config, shape, cpu)

    roomy, roomy_otherwise = sizes("deterministic=true"), sizes()
    monkeypatch.setattr(memory, "free_bytes", lambda _: 1e6)
    assert sizes("deterministic=true") == roomy != sizes()
    assert sizes() != roomy_otherwise  # so the shortage is one that counts
