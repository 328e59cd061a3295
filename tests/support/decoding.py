"""Decoders for tiny models, and ways to drive and check them."""

import random
from collections import Counter

import torch

from support.devices import DEVICE
from support.models import EOS, plain_logprobs, tiny_model
from tercet.models.fast_path import use_fast_path
from tercet.models.memory import EngineSizes
from tercet_explorer.engine.base import Request
from tercet_explorer.engine.torch.plain import PlainDecoder
from tercet_explorer.engine.torch.prepack import prepack
from tercet_explorer.engine.torch.runner import Runner
from tercet_explorer.engine.torch.scheduler import Scheduler, Weights
from tercet_explorer.engine.torch.startup import decoder_of, speed_up


def requests(temperature=1.0):
    numbers = random.Random(0)
    shapes = [(3, 4, 30), (40, 3, 5), (1, 1, 90), (9, 5, 20), (25, 2, 1)]
    return [
        Request([numbers.randrange(2, 40) for _ in range(length)], samples, new_tokens, temperature, seed)
        for seed, (length, samples, new_tokens) in enumerate(shapes)
    ]


def sizes_of(rows=8, slots=4096, prefill=2048, spare_states=8):
    return EngineSizes(rows, slots, prefill, longest=min(512, slots), spare_states=spare_states)


@torch.no_grad()
def decoder_for(name="llama", seed=0, dtype=torch.float32, **sizes):
    """With the speed-ups that the device has."""
    model = tiny_model(name, seed).to(DEVICE).requires_grad_(False)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    is_fast = use_fast_path(model)
    prepack(model)
    if not is_fast:
        return PlainDecoder(model, sizes_of(**sizes))
    speed_up(runner := Runner(model, sizes_of(**sizes)))
    return decoder_of(runner)


def scheduler_for(decoder, end_tokens=(EOS,), **options):
    scheduler = Scheduler(**options)
    scheduler.use(Weights(0, decoder, end_tokens))
    return scheduler


def finish(scheduler):
    ended = []
    while not scheduler.idle:
        ended += scheduler.step()
    return ended


def run(decoder, work, end_tokens=(EOS,), **options):
    """Requests arrive while others are being decoded. Returns their replies' tokens."""
    decoder.reset()
    scheduler, ended = scheduler_for(decoder, end_tokens, **options), []
    for request in work:
        scheduler.add(request)
        ended += scheduler.step() + scheduler.step()
    assert Counter(ended + finish(scheduler)) == Counter(work)
    return tokens_of(work)


def tokens_of(work):
    return [[reply.tokens for reply in request.replies] for request in work]


@torch.no_grad()
def gaps_to(model, work):
    """How far each sampled log-probability is from plain transformers'."""
    gaps = []
    for request in work:
        for reply in request.replies:
            expected = plain_logprobs(model, request.prompt + reply.tokens, request.temperature)
            gaps.append(expected[len(request.prompt) - 1 :] - torch.tensor(reply.logprobs))
    return torch.cat(gaps).abs()


def tokens_fed(decoder):
    """A list that gets the size of each pass that the model runs from now on."""
    sizes = []
    embeddings = decoder.runner.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    return sizes
