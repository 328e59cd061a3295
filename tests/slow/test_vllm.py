"""Training through real vLLM servers."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import vision, vllm
from support.models import EOS, plain_logprobs, save_tiny, tiny_model
from support.projects import GATED, ROOT, alive, free_address, wait_for
from tercet import vllm_setup
from tercet.errors import TercetError
from tercet.models import lora
from tercet_explorer.engine.base import Request
from tercet_explorer.engine.pool import make_engine
from tercet_explorer.engine.vllm.process import command

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(autouse=True)
def on_the_cpu(project, tmp_path, monkeypatch):
    for name, value in vllm.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    project.set(model={"path": str(save_tiny(tmp_path / "wide", "wide")), "dtype": "float32", "device": "cpu"})


def test_a_run_learns_through_a_server_that_sleeps_gets_deltas_and_does_not_outlive_it(project):
    rollout = {"engine": "vllm", "vllm": vllm.SETTINGS | {"sleep": True}, "samples": 8, "max_new_tokens": 6}
    project.set(rollout=rollout | {"temperature": 0.8}, steps=12, sync={"delta": True, "full_every": 4})
    launcher = project.start()
    wait_for(project.metrics, "the first step", timeout=240)
    (server,) = vllm.servers_under(project.services("explorer")[0]["pid"])
    started = [member.pid for member in (server, *server.children(recursive=True))]
    project.finish(launcher)
    lines, log = project.metrics(), (project.run_dir / "logs/explorer.log").read_text()
    assert max(line["actor/logprob_gap"] for line in lines) < 1e-3
    assert lines[-1]["rollout/reward"] > lines[0]["rollout/reward"] + 0.3
    assert sum(line["sync/bytes"] < line["sync/full_bytes"] for line in lines) == 9
    assert log.count("sleep mode is not supported on CPU") >= 2 * 11 and log.count("INFO Starting vLLM at") == 1
    assert len(started) > 1 and not any(map(alive, started)) and not list(project.run_dir.glob(".tercet-scratch*"))


@pytest.mark.parametrize("has_tower", [True, False], ids=["as its own class", "under names that vLLM would ignore"])
def test_a_multimodal_model_trains_an_adapter_and_outlives_a_kill(project, tmp_path, has_tower):
    if not has_tower:
        (project.run_dir / "tokenizer").mkdir(parents=True)  # as in a run from before towers were kept
    model = {"path": str(vllm.save_multimodal(tmp_path / "qwen", "qwen3_5")), "lora": {"rank": 4}}
    rollout = {"engine": "vllm", "vllm": vllm.SETTINGS | {"sleep": True}, "samples": 8, "max_new_tokens": 6}
    project.set(model=model | {"dtype": "bfloat16", "device": "cpu"}, rollout=rollout, steps=16)
    project.write("rewards.py", GATED)
    project.write("gate", "5")
    launcher = project.start()
    wait_for(lambda: len(project.metrics()) == 4, "four steps", timeout=240)
    (server,) = vllm.servers_under(project.services("explorer")[0]["pid"])
    server.kill()
    project.write("gate", "99")
    project.finish(launcher)
    lines, log = project.metrics(), (project.run_dir / "logs/explorer.log").read_text()
    assert max(line["actor/logprob_gap"] for line in lines) < 0.05
    assert lines[-1]["rollout/reward"] > lines[0]["rollout/reward"] + 0.2
    assert log.count("INFO Starting vLLM at") == log.count("applies the adapter") == 2
    assert has_tower or log.count("applies the adapter once it is renamed") == 2


def test_a_server_starts_again_for_images_and_samples_them_as_the_trainer_scores_them(project, tmp_path):
    model = vision.seeing_model("idefics3", hidden_size=128, head_dim=32, initializer_range=0.1)
    model.save_pretrained(tmp_path / "seeing")
    vision.seeing_processor("idefics3").save_pretrained(tmp_path / "seeing")
    rows = [{"question": "what is it?", "image": vision.as_url(vision.picture(seed, (16, 16)))} for seed in range(4)]
    project.write_tasks("train.jsonl", rows)
    rollout = {"engine": "vllm", "vllm": vllm.SETTINGS, "samples": 8, "max_new_tokens": 6}
    # vLLM resizes with torchvision, which rounds pixels differently from Pillow.
    unscaled = {"do_image_splitting": False, "size": {"longest_edge": 16}}
    settings = {"path": str(tmp_path / "seeing"), "processor_kwargs": unscaled}
    project.set(model=project.settings["model"] | settings, rollout=rollout, steps=3)
    project.finish(project.start(), timeout=500)
    assert max(line["actor/logprob_gap"] for line in project.metrics()) < 1e-3
    assert (project.run_dir / "logs/explorer.log").read_text().count("INFO Starting vLLM at") == 2


def test_the_documented_install_resolves(project):
    extra = [sys.executable, "-m", "uv", "pip", "compile", "--extra=vllm", str(ROOT / "pyproject.toml")]
    resolved = subprocess.run(extra, capture_output=True, text=True)
    assert "\nuv==" in resolved.stdout, resolved.stderr
    assert f"+ {vllm_setup.REQUIREMENT}\n" in project.tercet("install-vllm", "--dry-run")
    release = vllm_setup.REQUIREMENT.removeprefix("vllm==")
    assert f"vllm-openai:v{release}\n" in (ROOT / "docker-compose.gpu.yml").read_text()


@contextmanager
def started_by_hand(config, port):
    arguments, environment = command(config, 0, config.model.path, port)
    with subprocess.Popen(arguments, env=os.environ | environment, start_new_session=True) as server:
        try:
            yield
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def move_to_a_missing_layer(adapter, module):
    """vLLM loads such an adapter without a word, and applies the rest of it."""
    tensors = load_file(adapter / "adapter_model.safetensors")
    moved = {name.replace(module, module.replace(".1.", ".7.")): tensor.clone() for name, tensor in tensors.items()}
    save_file(moved, adapter / "adapter_model.safetensors")


def test_a_server_at_a_url_takes_adapters_gets_ours_back_and_may_not_ignore_part_of_one(project, tmp_path):
    project.set(rollout={"engine": "vllm", "vllm": vllm.SETTINGS})
    address, models = free_address(), []
    for version in range(2):
        models.append(lora.add_adapter(tiny_model("wide"), project.config("model.lora={rank: 4}").model.lora))
        with torch.no_grad():
            for parameter in (weight for weight in models[-1].parameters() if weight.requires_grad):
                parameter.normal_(std=0.02 * (version + 1))
        models[-1].save_pretrained(tmp_path / str(version))
    overrides = ["model.lora={rank: 4}", "model.dtype=bfloat16"]  # vLLM's adapters take no float32

    async def gaps(engine):
        await engine.generate(request := Request([2, 3, 4], 4, 20, 1.0, 0))
        found = torch.tensor([value for reply in request.replies for value in reply.logprobs])
        scored = (
            [plain_logprobs(model, [2, 3, 4, *reply.tokens])[2:] for reply in request.replies] for model in models
        )
        return [(torch.cat(values) - found).abs().mean() for values in scored]

    async def scenario():
        config = project.config(*overrides, f"rollout.vllm={{urls: ['http://{address}/v1']}}")
        engine, intruder = make_engine(config), make_engine(config)
        running = asyncio.create_task(engine.run())
        for version in range(2):
            shutil.copytree(tmp_path / str(version), tmp_path / "slot", dirs_exist_ok=True)  # as in shared memory
            await engine.load(tmp_path / "slot", version, EOS)
            found = await gaps(engine)
            assert found[version] < 0.03 and found[1 - version] > 0.1
        await intruder.load(tmp_path / "0", 0, EOS)
        await intruder._server.close()
        assert (await gaps(engine))[1] < 0.03 and not running.done()

        move_to_a_missing_layer(tmp_path / "0", "layers.1.mlp.down_proj")
        with pytest.raises(TercetError, match=r"ignores the adapter's weights for model.layers.7.mlp.down_proj, so"):
            await engine.load(tmp_path / "0", 2, EOS)

    with started_by_hand(project.config(*overrides), int(address.partition(":")[2])):
        asyncio.run(scenario())


def test_a_server_that_cannot_start_ends_the_run_with_its_own_words(project, tmp_path):
    python = tmp_path / "python"
    python.write_text(
        '#!/bin/sh\n[ "$1" = -c ] || { echo "ValueError: No available memory for the cache blocks."; exit 1; }'
    )
    python.chmod(0o755)
    project.set(rollout={"engine": "vllm", "vllm": {"python": str(python)}})
    assert "cache blocks.\nRaise `rollout.vllm.memory_fraction`" in project.run(code=2)


def test_a_url_that_never_answers_is_named(project):
    async def load():
        project.set(rollout={"engine": "vllm", "vllm": {"urls": [f"http://{free_address()}"], "start_timeout_s": 0.3}})
        engine = make_engine(project.config())
        try:
            await engine.load(None, 0, EOS)
        finally:
            await engine._server.close()

    with pytest.raises(TercetError, match=r"start_timeout_s.*127\.0\.0\.1"):
        asyncio.run(load())


def test_each_server_gets_its_own_gpus_and_share_of_memory(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    config = project.config("rollout={engine: vllm, vllm: {devices: [[0], [2, 3]]}}")
    arguments, environment = command(config, 1, "model", 1)
    assert config.rollout.engine_count == 2 and environment["CUDA_VISIBLE_DEVICES"] == "6,7"
    assert {"--tensor-parallel-size=2", "--gpu-memory-utilization=0.85", "--host=127.0.0.1"} <= set(arguments)
    assert (
        "--gpu-memory-utilization=0.15" in command(project.config("rollout={engine: vllm, engines: 2}"), 0, "m", 1)[0]
    )
