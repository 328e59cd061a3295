import asyncio
import json
import shutil

import grpc
import pytest

from support.projects import free_address, wait_for
from tercet import run_folder, vllm_setup
from tercet.net import rpc
from tercet.net.service import Addresses
from tercet.records import wire
from tercet.v1.common_pb2 import Sampling, Snapshot
from tercet.v1.explorer_pb2 import GenerateRequest, TokenizeRequest
from tercet.v1.explorer_pb2_grpc import ExplorerServiceStub
from tercet.weights import folders
from tercet.weights.roads import Versions
from tercet_explorer.engine.idle import IdleEngine
from tercet_explorer.engine.pool import Engines
from tercet_explorer.explorer import Explorer


def row(reply):
    return TokenizeRequest(
        row_json=json.dumps({"prompt": "1 + 1?", "replies": {"demonstration": reply}, "system": None})
    )


def check_explorer(address):
    wait_for(lambda: rpc.is_serving(address, 1), "the explorer")
    with rpc.blocking_channel(address) as channel:
        explorer = ExplorerServiceStub(channel)
        (experience,) = wire.decode_group(explorer.Tokenize(row("2")).group).experiences
        assert len(experience.tokens) > experience.prompt_length > 1
        with pytest.raises(grpc.RpcError, match="the model's context is 512"):
            explorer.Tokenize(row("2" * 600))
        with pytest.raises(grpc.RpcError, match="samples nothing"):
            explorer.Generate(GenerateRequest(text="1 + 1?", sampling=Sampling(samples=1, max_new_tokens=1)))


@pytest.mark.parametrize("engine", ["engine: torch", "engine: vllm, vllm: {python: /bin/false}"])
def test_an_explorer_that_samples_nothing_tokenizes_with_no_weights_and_no_vllm(project, model_folder, engine):
    shutil.copytree(model_folder, project.folder / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = project.config("algorithm.name=sft", "rewards=[]", "model.path=./model", f"rollout={{{engine}}}")
    vllm_setup.check(config)
    version = Snapshot(folder=f"{run_folder.VERSIONS}/step-0.epoch-1")
    (config.run_dir / version.folder).mkdir(parents=True)  # empty, so it could not be opened
    shutil.copytree(project.folder / "model", config.run_dir / run_folder.TOKENIZER)
    addresses = Addresses(redis=f"redis://{free_address()}", buffer=free_address(), listen=free_address())

    async def scenario():
        async with rpc.channel(addresses.buffer) as buffer:
            explorer = Explorer(config, addresses, buffer)
            running = asyncio.create_task(explorer.run())
            await explorer._engines.load(version)
            await asyncio.to_thread(check_explorer, addresses.listen)
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)

    asyncio.run(scenario())


def test_on_a_host_without_the_model_the_context_comes_from_the_version(project, model_folder):
    config = project.config("algorithm.name=sft", "rewards=[]", f"model.path={project.folder / 'absent'}")
    version = Snapshot(folder=f"{run_folder.VERSIONS}/step-0.epoch-1")
    (config.run_dir / run_folder.VERSIONS).mkdir(parents=True)
    with folders.writing(config.run_dir / version.folder) as folder:
        shutil.copy(model_folder / "config.json", folder)
    shutil.copytree(model_folder, config.run_dir / run_folder.TOKENIZER)
    engines = Engines(config, Versions(config))
    asyncio.run(engines.load(version))
    assert engines.context == 512


def test_a_supervised_run_with_held_out_tasks_has_a_real_engine(project):
    config = project.config("algorithm.name=sft", "eval.path=test.jsonl")
    assert not any(isinstance(engine, IdleEngine) for engine in Engines(config, Versions(config)).all)
