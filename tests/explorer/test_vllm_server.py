"""How the explorer starts a vLLM server, puts it to sleep and wakes it, seen from a stand-in."""

import asyncio
import json
import os
import shutil
import signal
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file

from support.hub import NAME, cache_revisions
from support.models import EOS, tiny_model
from support.projects import ROOT, free_address
from support.vllm import save_multimodal
from tercet.models import lora
from tercet.net import rpc
from tercet.v1 import buffer_pb2, buffer_pb2_grpc, trainer_pb2, trainer_pb2_grpc
from tercet.weights.roads import VersionGoneError
from tercet_explorer.engine.base import LengthLimitError, Request
from tercet_explorer.engine.pool import make_engine
from tercet_explorer.engine.vllm.start_order import POLL_S, may_share_with_trainer

LORA = ("model.lora={rank: 12}", "model.dtype=bfloat16")


class StandIn:
    def __init__(self, folder):
        self.folder, self.python = folder, folder / "python"
        script = ROOT / "tests/support/stand_in_vllm.py"
        self.python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{script}" "{folder}" "$@"')
        self.python.chmod(0o755)
        (folder / "journal.jsonl").touch()

    def calls(self, prefix):
        entries = map(json.loads, (self.folder / "journal.jsonl").read_text().splitlines())
        return [entry for entry in entries if entry["route"].startswith(prefix)]

    async def has_started(self, times):
        async with asyncio.timeout(60):
            while len(self.calls("start")) < times:
                await asyncio.sleep(0.05)

    async def stays_at(self, starts):
        await asyncio.sleep(6 * POLL_S)
        assert len(self.calls("start")) == starts


@pytest.fixture
def server(project, tmp_path):
    stand_in = StandIn(tmp_path)
    project.set(rollout={"engine": "vllm", "vllm": {"python": str(stand_in.python), "sleep": True}})
    return stand_in


@asynccontextmanager
async def running(config, buffer=None, index=0):
    engine = make_engine(config, index, buffer)
    task = asyncio.create_task(engine.run())
    try:
        yield engine
    finally:
        task.cancel()
        await asyncio.wait([task])


async def sample(engine):
    await engine.generate(Request([2, 3], 1, 1, 1.0, 0))


def save_model(folder):
    tiny_model("qwen2").save_pretrained(folder)
    return folder


def save_adapter(folder, config, model="qwen2"):
    lora.add_adapter(tiny_model(model), config.model.lora).save_pretrained(folder, save_embedding_layers=False)
    return folder


def test_with_a_token_the_server_has_no_port_and_only_its_user_can_open_its_socket(project, server, monkeypatch):
    monkeypatch.setenv("TERCET_TOKEN", "secret")

    async def scenario():
        async with running(project.config()) as engine:
            await engine.load(None, 0, EOS)
            os.kill(server.calls("start")[0]["pid"], signal.SIGKILL)
            await sample(engine)
            start = server.calls("start")[1]
            (socket,) = [Path(flag.removeprefix("--uds=")) for flag in start["arguments"] if "--uds=" in flag]
            assert socket.is_socket() and socket.parent.stat().st_mode & 0o777 == 0o700
            assert not psutil.Process(start["pid"]).net_connections("inet")
            return socket

    assert not asyncio.run(scenario()).parent.exists()


def test_a_revision_is_what_the_server_starts_from_and_reads_again_after_sleep(project, server, tmp_path, monkeypatch):
    folders = cache_revisions(tmp_path / "hub", monkeypatch)

    async def scenario():
        async with running(project.config(f"model.path={NAME}", "model.revision=early")) as engine:
            await engine.load(None, 0, EOS)
            await sample(engine)
            await engine.sleep()
            await sample(engine)

    asyncio.run(scenario())
    assert len(server.calls("/collective_rpc")) == 1
    assert [call["weights"] for call in server.calls("/v1/completions")] == [str(folders["early"])] * 2


def test_sleep_discards_whole_weights_and_waking_reads_the_new_ones_or_the_same(project, server, tmp_path):
    first, second = save_model(tmp_path / "first"), save_model(tmp_path / "second")

    async def scenario():
        async with running(project.config()) as engine:
            await engine.load(first, 0, EOS)
            await engine.sleep()
            await sample(engine)
            await engine.sleep()
            await engine.load(second, 1, EOS)
            await sample(engine)

    asyncio.run(scenario())
    assert [call["route"] for call in server.calls("/sleep")] == ["/sleep?level=2"] * 2
    assert [call["weights"] for call in server.calls("/v1/completions")] == [str(first), str(second)]
    assert len(server.calls("start")) == 1 and len(server.calls("/collective_rpc")) == 2


def test_sleep_keeps_the_model_under_an_adapter(project, server, tmp_path):
    config = project.config(*LORA)

    async def scenario():
        async with running(config) as engine:
            await engine.load(None, 0, EOS)
            for version in (1, 2):
                await engine.load(save_adapter(tmp_path / str(version), config), version, EOS)
                await engine.sleep()
            await sample(engine)

    asyncio.run(scenario())
    (completion,) = server.calls("/v1/completions")
    assert completion["weights"] == config.model.path
    assert completion["model"] == server.calls("/v1/load_lora_adapter")[-1]["lora_name"]
    assert len(server.calls("start")) == 1 and not server.calls("/collective_rpc")


@pytest.mark.parametrize(
    ("model", "targets", "flags"),
    [
        ("qwen2", [], ["--max-lora-rank=16"]),
        ("experts", [], ["--max-lora-rank=32", "--enable-mixed-moe-lora-format"]),
        ("experts", ["q_proj"], ["--max-lora-rank=16"]),
        ("qwen2", ["q_proj", "lm_head"], ["--max-lora-rank=16", "--lora-target-modules", "lm_head", "q_proj"]),
    ],
)
def test_a_server_is_started_for_what_the_adapter_holds(project, server, tmp_path, model, targets, flags):
    config = project.config(*LORA, f"model.lora.targets={targets}")

    async def scenario():
        async with running(config) as engine:
            await engine.load(save_adapter(tmp_path / "adapter", config, model), 0, EOS)

    asyncio.run(scenario())
    arguments = server.calls("start")[0]["arguments"]
    assert arguments[arguments.index("--enable-lora") + 1 :] == flags
    (loading,) = server.calls("/v1/load_lora_adapter")
    assert loading["is_3d_lora_weight"] == ("--enable-mixed-moe-lora-format" in flags)


def test_a_multimodal_checkpoint_starts_as_a_language_model_and_is_untied_on_a_cpu(project, server, tmp_path):
    folder = save_multimodal(tmp_path / "gemma", "gemma3")

    async def scenario():
        async with running(project.config("model.device=cpu")) as engine:
            await engine.load(folder, 0, EOS)
            await sample(engine)

    asyncio.run(scenario())
    assert "--language-model-only" in server.calls("start")[0]["arguments"]
    untied = Path(server.calls("/v1/completions")[0]["weights"])
    embeddings = transformers.AutoModelForCausalLM.from_pretrained(folder).get_input_embeddings().weight
    assert torch.equal(load_file(untied / "untied.safetensors")["lm_head.weight"], embeddings)
    assert not transformers.AutoConfig.from_pretrained(untied).get_text_config().tie_word_embeddings


def test_without_a_context_the_server_fits_one_to_its_memory_and_the_log_says_so(project, server, caplog):
    (server.folder / "context").write_text("100")

    async def scenario():
        async with running(project.config()) as engine:
            await engine.load(None, 0, EOS)
            with pytest.raises(LengthLimitError):
                await engine.generate(Request([2] * 100, 1, 1, 1.0, 0))

    asyncio.run(scenario())
    assert "--max-model-len=auto" in server.calls("start")[0]["arguments"]
    assert "takes 100 tokens in a prompt and reply, of the model's 512" in caplog.text


def test_a_version_that_goes_while_the_server_starts_is_no_failure_of_the_servers(project, server, tmp_path):
    slow = server.folder / "slow"

    async def lose(folder, start):
        await server.has_started(start)
        shutil.rmtree(folder)
        slow.unlink()

    async def scenario():
        async with running(project.config()) as engine:
            slow.touch()
            loading = asyncio.create_task(engine.load(save_model(tmp_path / "first"), 1, EOS))
            await lose(tmp_path / "first", start=1)
            with pytest.raises(VersionGoneError):
                await loading

            await engine.load(save_model(tmp_path / "second"), 1, EOS)
            slow.touch()
            os.kill(server.calls("start")[-1]["pid"], signal.SIGKILL)
            sampling = asyncio.create_task(sample(engine))
            await lose(tmp_path / "second", start=3)
            await server.stays_at(3)

            await engine.load(save_model(tmp_path / "rebuilt"), 1, EOS)
            await sampling

    asyncio.run(scenario())
    assert [call["weights"] for call in server.calls("/v1/completions")] == [str(tmp_path / "rebuilt")]


class BufferAndTrainer(buffer_pb2_grpc.BufferServiceServicer, trainer_pb2_grpc.TrainerServiceServicer):
    """Answers the two calls by which an explorer follows the trainer."""

    def __init__(self):
        self.address = free_address()
        self.progress = trainer_pb2.GetProgressResponse(epoch=1, activity="loading")

    async def GetStatus(self, request, context):
        return buffer_pb2.GetStatusResponse(trainer=self.address)

    async def GetProgress(self, request, context):
        return self.progress

    @asynccontextmanager
    async def serving(self):
        buffer = (buffer_pb2_grpc.add_BufferServiceServicer_to_server, self)
        trainer = (trainer_pb2_grpc.add_TrainerServiceServicer_to_server, self)
        async with rpc.serving(self.address, buffer, trainer), rpc.channel(self.address) as channel:
            yield buffer_pb2_grpc.BufferServiceStub(channel)


def test_a_server_starts_after_the_trainer_and_again_if_the_trainers_memory_changes_meanwhile(project, server):
    peers = BufferAndTrainer()
    trainer = peers.progress
    (slow := server.folder / "slow").touch()

    async def scenario():
        async with peers.serving() as buffer, running(project.config(), buffer) as engine:
            loading = asyncio.create_task(engine.load(None, 0, EOS))
            await server.stays_at(0)
            trainer.activity = "waiting"
            await server.has_started(1)

            trainer.epoch, trainer.activity = 2, "loading"
            await server.stays_at(1)
            trainer.activity = "waiting"
            await server.has_started(2)

            trainer.activity = "training"  # on another explorer's rollouts
            await server.stays_at(2)
            trainer.step = 1
            await server.has_started(3)

            trainer.step = 2
            await server.stays_at(3)
            slow.unlink()
            await loading

    asyncio.run(scenario())


def test_two_servers_on_one_gpu_start_in_turn(project, server):
    config = project.config("rollout.engines=2")
    (slow := server.folder / "slow").touch()

    async def scenario():
        async with running(config) as first, running(config, index=1) as second:
            loading = asyncio.gather(first.load(None, 0, EOS), second.load(None, 0, EOS))
            await server.has_started(1)
            await server.stays_at(1)
            slow.unlink()
            await loading

    asyncio.run(scenario())
    assert len(server.calls("start")) == 2


@pytest.mark.parametrize(
    ("overrides", "shares"),
    [
        ([], True),
        (["model.device=cuda:1"], False),
        (["rollout.vllm.devices=[[1]]"], False),
        (["rollout.vllm.devices=[[1]]", "trainer.ranks=2"], True),
        (["rollout.vllm.devices=[[2, 3]]", "trainer.devices=['cuda:0', 'cuda:3']"], True),
    ],
)
def test_only_a_server_on_one_of_the_trainers_gpus_waits_for_it(project, server, overrides, shares):
    assert may_share_with_trainer(project.config("model.device=cuda", *overrides), 0) == shares
