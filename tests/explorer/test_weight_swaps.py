"""A new version is copied into the engine's own tensors, on which its graphs were recorded."""

import asyncio

import pytest
import torch

from support.decoding import gaps_to
from support.learning import leader_of
from support.models import EOS, tiny_model
from tercet.config.model import LoraConfig
from tercet.models import lora
from tercet.weights import folders, shared_memory
from tercet.weights.roads import Versions
from tercet_explorer.engine.base import Request
from tercet_explorer.engine.pool import make_engine
from tercet_trainer.state.publishing import Publisher


def adapted(seed):
    model = lora.add_adapter(tiny_model(), LoraConfig())
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.05)
    return model


VERSIONS = {
    "the same names": lambda seed: tiny_model("llama", seed),
    "renamed as they load": lambda seed: tiny_model("experts", seed),
    "an adapter": adapted,
}


@pytest.mark.parametrize("kind", VERSIONS)
def test_a_version_keeps_the_decoder_and_the_addresses_of_the_weights(project, tmp_path, kind):
    async def scenario():
        engine, seen = make_engine(project.config()), []
        running = asyncio.create_task(engine.run())
        for version in (0, 1):
            with folders.writing(tmp_path / str(version)) as folder:
                (model := VERSIONS[kind](version)).save_pretrained(folder)
            await engine.load(tmp_path / str(version), version, EOS)
            await engine.generate(request := Request([2, 3, 4, 5], 4, 12, 1.0, 0))
            assert gaps_to(model, [request]).max() < 2e-4 and request.cached_tokens == 0
            seen.append((engine._decoder, [weight.data_ptr() for weight in engine._model.parameters()]))
        running.cancel()
        return seen

    before, after = asyncio.run(scenario())
    assert before == after


@pytest.mark.parametrize("name", ["llama", "experts"])
def test_an_engine_keeps_its_version_while_the_slot_that_it_came_from_is_filled_again(project, name):
    config = project.config()
    leader, learner = leader_of(config, name=name)
    publisher, versions, used = Publisher(config, leader), Versions(config), set()

    def publish(seed):
        learner.policy.model.load_state_dict(tiny_model(name, seed).state_dict())
        leader.step += 1
        publisher.prune([], epoch=1)
        version, _ = publisher.publish(publisher.stage(epoch=1))
        return version

    async def scenario():
        engine = make_engine(config)
        running = asyncio.create_task(engine.run())
        version = publish(seed=0)
        for seed in range(3):
            with versions.open(version) as slot:
                used.add(slot)
                await engine.load(slot, version.step, EOS)
            version = publish(seed + 1)
            await engine.generate(request := Request([2, 3, 4, 5], 4, 12, 1.0, 0))
            assert gaps_to(tiny_model(name, seed), [request]).max() < 2e-4
        running.cancel()

    try:
        asyncio.run(scenario())
    finally:
        shared_memory.remove_own()
    (slot,) = used
    assert shared_memory.is_slot(slot)
