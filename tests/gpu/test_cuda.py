"""What only a GPU can show: the real kernels, graphs and compiler, in bfloat16. `make test-gpu` runs these."""

import os
import signal

import pytest
import torch

from support.attention import FLASH_LAYERS, LAYERS, kernel_error, random_tree, tree_error
from support.decoding import decoder_for, gaps_to, requests, run
from support.learning import backward, batch_of, gradients, learner_of, sampled_group
from support.models import save_tiny, tiny_model
from support.projects import wait_for
from support.recurrence import RULES, delta_kernel_error
from tercet.models.backends.choice import choose_scan
from tercet.models.backends.delta_rule import FusedScan
from tercet.models.backends.flash import FlashAttention
from tercet.models.backends.portable import PortableAttention
from tercet.models.fast_path import use_fast_path
from tercet_explorer.engine.base import Request
from tercet_explorer.engine.torch import pooled
from tercet_trainer.step.sizing import MicroBatches

pytestmark = pytest.mark.gpu


@pytest.fixture
def compiling(caplog):
    """The other tests run uncompiled, to save time."""
    torch.compiler.reset()
    caplog.set_level("INFO")
    with torch._dynamo.config.patch(disable=False):
        yield


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("name", LAYERS)
def test_the_triton_kernel_against_float64(name, dtype, tolerance):
    from tercet_explorer.engine.torch.kernels import cuda

    for lengths in ([1, 65, 130, 3000], list(range(1, 260))):  # split rows, and whole ones
        assert kernel_error(cuda.attend, LAYERS[name], lengths, "cuda", dtype) < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("name", RULES)
def test_the_triton_kernel_of_the_delta_rule_against_float64(name, dtype, tolerance):
    from tercet_explorer.engine.torch.kernels import delta_cuda

    assert delta_kernel_error(delta_cuda.step, RULES[name], "cuda", dtype) < tolerance


def test_flash_linear_attention_passes_its_check():
    assert use_fast_path(model := tiny_model("hybrid").cuda())
    assert choose_scan(model, torch.bfloat16) is FusedScan


@pytest.mark.parametrize("name", FLASH_LAYERS)
def test_tree_attention_against_float64(name):
    for seed in range(4):
        assert tree_error(FlashAttention, LAYERS[name], random_tree(seed, 150), "cuda", torch.bfloat16) < 1e-2
        assert tree_error(PortableAttention, LAYERS[name], random_tree(seed, 150), "cuda") < 1e-4


@pytest.mark.parametrize("name", ["llama", "some windows", "capped scores", "hybrid"])
def test_the_engine_has_every_speed_up_and_the_models_logprobs(name, compiling, caplog, monkeypatch):
    monkeypatch.setattr(pooled, "_HEADROOM", 2)
    decoder = decoder_for(name, dtype=torch.bfloat16, slots=400)
    work = [*requests(), Request([7] * 30, 6, 120, 0.7, 9), cut := Request([8], 2, 9, 1.0, 0)]
    cut.top_k, cut.top_p, cut.likeliest = 2, 0.99, 2
    run(decoder, work, ())
    assert caplog.text.count(" is on: ") == (6 if name == "hybrid" else 4) and "switched off" not in caplog.text
    assert gaps_to(tiny_model(name), work[:-1]).mean() < 0.03 and work[5].prefilled_tokens > 30
    for reply in cut.replies:
        for logprob, likeliest in zip(reply.logprobs, reply.likeliest, strict=True):
            assert min(abs(logprob - value) for _, value in likeliest) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mixture_of_experts_samples_whether_or_not_it_can_be_replayed(dtype):
    run(decoder_for("experts", dtype=dtype), work := requests())
    assert gaps_to(tiny_model("experts"), work).median() < 0.03
    assert torch.randn(3, device="cuda").isfinite().all()  # a failed recording must leave the generator usable


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("some windows", ["algorithm=gspo"]),
        ("llama", ["algorithm={name: ppo, kl_penalty: 0}"]),
        ("llama", ["algorithm.kl_loss=0.1", "model.lora={}", "optimizer.gradient_checkpointing=true"]),
    ],
    ids=["gspo", "ppo", "lora"],
)
def test_the_compiled_trainer_has_the_cpus_gradient_and_never_waits(
    project, name, overrides, compiling, caplog, monkeypatch
):
    groups = [sampled_group(tiny_model(name), [1, 0, 0, 2], seed) for seed in range(3)]
    on_cpu = project.config("model.device=cpu", *overrides)
    backward(expected := learner_of(on_cpu, name, device="cpu"), batch_of(on_cpu, groups))
    config = project.config("model.dtype=bfloat16", "optimizer.micro_batch_tokens=300", *overrides)
    learner = learner_of(config, name, dtype=torch.bfloat16 if config.model.lora else torch.float32)
    metrics = backward(learner, batch_of(config, groups))
    found, wanted = (own.policy.optimizer.gradient_norms().cpu() for own in (learner, expected))
    assert caplog.text.count(" is on: ") == 2 and "switched off" not in caplog.text
    assert torch.dist(found, wanted) < 0.1 * wanted.norm() and metrics["actor/logprob_gap"] < 0.05

    def without_waiting(self, groups, of=MicroBatches.of):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield from of(self, groups)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(MicroBatches, "of", without_waiting)
    assert backward(learner, batch_of(config, groups))["actor/micro_batches"] == 3


def test_the_trainer_really_runs_out_of_memory_and_goes_on(project, caplog):
    config = project.config("optimizer.micro_batch_tokens=100000")
    groups = [sampled_group(tiny_model(), [1, 0, 0, 2], seed, lengths=(300,) * 4) for seed in range(60)]
    roomy, tight = learner_of(config), learner_of(config)
    backward(roomy, batch_of(config, groups))
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 150e6
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    try:
        backward(tight, batch_of(config, groups))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Out of memory in the trainer" in caplog.text
    torch.testing.assert_close(gradients(tight.policy.model), gradients(roomy.policy.model), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize(
    "overrides",
    [
        ["sync.delta=true"],
        ["model.lora={}", "sync.mode=async", "rollout.engines=2", "rollout.max_new_tokens=40"],
        ["optimizer.offload=true"],
    ],
    ids=["on-policy", "async lora on two engines", "offload"],
)
def test_a_run_learns_through_a_killed_explorer_and_trainer(project, tmp_path, overrides):
    project.set(
        model={"path": str(save_tiny(tmp_path / "windowed", "some windows"))},
        tasks=project.settings["tasks"] | {"per_step": 8},
    )
    launcher = project.start("steps=24", "checkpoint.every=4", *overrides)
    wait_for(lambda: len(project.metrics()) >= 6 or launcher.poll() is not None, "step 6", timeout=200)
    for name in ("explorer", "trainer"):
        os.kill(project.services(name)[0]["pid"], signal.SIGKILL)
    output, lines = project.finish(launcher), project.metrics()
    assert output.count("has been started again") == 2 and "switched off" not in output
    assert [line["step"] for line in lines] == list(range(1, 25)) and set(project.status()["drops"]) <= {"stale"}
    assert lines[-1]["rollout/reward"] > 1.5 * lines[0]["rollout/reward"]
    assert "Graph replay is on" in (project.run_dir / "logs" / "explorer.log").read_text()
    on_policy = [line for line in lines if line["rollout/version"] == line["step"] - 1]
    assert on_policy and max(line["actor/logprob_gap"] for line in on_policy) < 0.05


def test_a_quantized_run_samples_from_the_policy_that_it_trains(project):
    project.run("model.dtype=bfloat16", "model.lora={}", "model.quantize=nf4", "steps=3")
    lines = project.metrics()
    assert len(lines) == 3 and max(line["actor/logprob_gap"] for line in lines) < 0.05
    assert any(line["actor/grad_norm"] > 0 for line in lines)
