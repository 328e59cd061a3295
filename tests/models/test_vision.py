"""Images through the engine and the trainer, against plain transformers with the model's real processor."""

import dataclasses

import pytest
import torch

import standins
from support.decoding import finish, run, scheduler_for, sizes_of
from support.devices import DEVICE
from support.image_prompts import Prompt
from support.learning import backward, batch_of
from support.models import with_long_memory
from support.vision import IMAGE_TOKEN, SEEING, picture, seeing_model, seeing_processor
from tercet.models.backends.flash import FlashAttention
from tercet.models.fast_path import use_fast_path
from tercet.models.towers import towers_of
from tercet.models.vision import Vision
from tercet.records.experience import Experience, Group
from tercet_explorer.engine.torch.runner import Runner
from tercet_explorer.engine.torch.startup import decoder_of, speed_up
from tercet_trainer.learner import Learner
from tercet_trainer.policy import load_base

RED, BLUE, LARGE = picture(0), picture(1), picture(2, size=(32, 48))


def prompts_for(name):
    """The first two differ only in their pixels, and the last has no image."""
    cases = [("see ", RED, " what?"), ("see ", BLUE, " what?"), ("see ", RED, " and ", LARGE, RED, "!"), ("see it",)]
    return [Prompt(name, *parts) for parts in cases]


def model_of(name):
    return with_long_memory(seeing_model(name))


def config_for(project, name, *overrides):
    model_of(name).save_pretrained(project.folder / name)
    seeing_processor(name).save_pretrained(project.folder / name)
    return project.config(f"model.path={project.folder / name}", *overrides)


@torch.no_grad()
def decoder_for(config, name, **sizes):
    model = model_of(name).to(DEVICE).requires_grad_(False)
    assert use_fast_path(model)
    speed_up(runner := Runner(model, sizes_of(**sizes), Vision(config.model, model)))
    return decoder_of(runner)


def tower_calls(model):
    calls = []
    tower = max(towers_of(model).values(), key=lambda part: len(list(part.modules())))
    tower.register_forward_pre_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize("prefill", [2048, 5])
@pytest.mark.parametrize("name", [*SEEING, "qwen3_vl"])
@torch.no_grad()
def test_sampled_logprobs_are_the_models_own_and_the_tower_sees_each_image_once(project, name, prefill):
    decoder, prompts = decoder_for(config_for(project, name), name, prefill=prefill), prompts_for(name)
    calls, work = tower_calls(decoder.runner.model), [prompt.request() for prompt in [*prompts, prompts[2]]]
    run(decoder, work, end_tokens=[IMAGE_TOKEN])  # transformers takes any such token for a part of an image
    reference = model_of(name)
    for prompt, request in zip([*prompts, prompts[2]], work, strict=True):
        for reply in request.replies:
            tokens = [token for token in reply.tokens if token != IMAGE_TOKEN]
            assert reply.logprobs[: len(tokens)] == pytest.approx(prompt.logprobs(reference, tokens).tolist(), abs=2e-4)
    assert work[0].replies[0].logprobs != work[1].replies[0].logprobs
    assert len(calls) == 3 and work[-1].prefilled_tokens == 1


@pytest.mark.parametrize(("is_frozen", "has_flash"), [(True, False), (False, False), (True, True)])
@pytest.mark.parametrize("name", [*SEEING, "qwen3_vl"])
def test_gradients_are_the_models_own(project, name, is_frozen, has_flash):
    config, reference = config_for(project, name, f"model.freeze_vision={is_frozen}"), model_of(name)
    learner, groups, total, count = Learner(config, load_base(config)), [], 0, 0
    if has_flash and DEVICE == "cpu":
        standins.install_flash()
        learner.policy.scorer = dataclasses.replace(learner.policy.scorer, backend=FlashAttention)
    for prompt in prompts_for(name):
        members = []
        for reward, reply in enumerate([list(range(30, 50)), [30, 31, 77]]):
            logprobs = prompt.logprobs(reference, reply)
            total, count = total - (reward - 0.5) / (0.5**0.5 + 1e-4) * logprobs.sum(), count + len(reply)
            sampled = {"logprobs": logprobs, "reward": reward, "images": prompt.images}
            members.append(Experience(prompt.tokens + reply, prompt_length=len(prompt.tokens), **sampled))
        groups.append(Group(members))
    calls = tower_calls(learner.policy.model)
    metrics = backward(learner, batch_of(config, groups))
    (total / count).backward()

    assert metrics["actor/logprob_gap"] < 1e-4 and len(calls) == 3
    towers = tuple(towers_of(reference))
    for (path, ours), expected in zip(learner.policy.model.named_parameters(), reference.parameters(), strict=True):
        if is_frozen and path.startswith(towers):
            assert ours.grad is None
        elif expected.grad is not None:
            torch.testing.assert_close(ours.grad.cpu(), expected.grad, atol=5e-5, rtol=1e-3)


def test_a_placeholder_that_the_model_writes_is_an_ordinary_token_to_sampler_and_trainer(project):
    config, prompt = config_for(project, "qwen3_5"), Prompt("qwen3_5", RED, "?")
    prompt.tokens += [40, IMAGE_TOKEN, IMAGE_TOKEN, 41]
    run(decoder_for(config, "qwen3_5"), [request := prompt.request(samples=1)])
    reply, learner = request.replies[0], Learner(config, load_base(config))
    given = {"logprobs": reply.logprobs, "prompt_length": len(prompt.tokens), "images": prompt.images}
    assert learner.gap_to([Experience(prompt.tokens + reply.tokens, **given)]) < 1e-4


def test_an_image_that_cannot_be_used_is_refused_and_the_others_are_served(project):
    decoder, prompt = decoder_for(config_for(project, "gemma3"), "gemma3"), Prompt("gemma3", RED, "?")
    work, (image,) = [prompt.request() for _ in range(4)], prompt.images
    work[0].images = [dataclasses.replace(image, digest="ab" * 32, data=b"no picture")]
    work[1].images = [dataclasses.replace(image, count=3)]
    work[2].prompt = prompt.tokens[: image.start + image.count]
    scheduler = scheduler_for(decoder, ())
    for request in work:
        scheduler.add(request)
    finish(scheduler)
    assert all(isinstance(request.refusal, ValueError) for request in work[:3])
    assert "processor makes 4" in str(work[1].refusal) and "ends inside an image" in str(work[2].refusal)
    assert len(work[3].replies[0].tokens) == 20 and decoder.room == 4096
