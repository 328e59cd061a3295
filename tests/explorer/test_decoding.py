import functools
import random
from collections import Counter

import pytest
import torch

from support.models import EOS, FAST, PLAIN, plain_logprobs, tiny_model
from tercet.models.attention import PackedAttention, Segment, use_fast_path
from tercet_explorer.engine import kernel
from tercet_explorer.engine.base import Request
from tercet_explorer.engine.decoders import FastDecoder, PlainDecoder
from tercet_explorer.engine.prepack import prepack
from tercet_explorer.engine.sampler import cut_off, sample
from tercet_explorer.engine.scheduler import Scheduler, Weights


def requests(temperature=1.0):
    numbers = random.Random(0)
    shapes = [(3, 4, 30), (40, 3, 5), (1, 1, 90), (9, 5, 20), (25, 2, 1)]
    return [
        Request([numbers.randrange(2, 40) for _ in range(length)], samples, new_tokens, temperature, seed)
        for seed, (length, samples, new_tokens) in enumerate(shapes)
    ]


def decoder_for(name, seed=0):
    model = tiny_model(name, seed)
    fast = use_fast_path(model)
    prepack(model)
    return FastDecoder(model) if fast else PlainDecoder(model)


def run(decoder, work, max_rows=8, end_tokens=(EOS,)):
    """Requests arrive while others are being decoded."""
    scheduler, done = Scheduler(max_rows), []
    scheduler.use(Weights(0, decoder, end_tokens))
    for request in work:
        scheduler.add(request)
        done += scheduler.step() + scheduler.step()
    while not scheduler.idle:
        done += scheduler.step()
    assert Counter(done) == Counter(work)
    return [[reply.tokens for reply in request.replies] for request in work]


@pytest.mark.parametrize("temperature", [0.6, 1.5])
@pytest.mark.parametrize("name", FAST | PLAIN)
@torch.no_grad()
def test_logprobs_are_those_of_plain_transformers(name, temperature):
    run(decoder_for(name), work := requests(temperature))
    reference = tiny_model(name)
    for request in work:
        for reply in request.replies:
            expected = plain_logprobs(reference, request.prompt + reply.tokens, temperature)[-len(reply.tokens) :]
            torch.testing.assert_close(torch.tensor(reply.logprobs), expected, atol=2e-4, rtol=1e-4)
            assert EOS not in reply.tokens[:-1]
            assert reply.finish_reason == ("stop" if reply.tokens[-1] == EOS else "length")
            assert reply.finish_reason == "stop" or len(reply.tokens) == request.max_new_tokens


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_our_kernel_and_torchs_agree_as_rows_come_and_go(dtype, monkeypatch, caplog):
    def logits():
        model = tiny_model("qwen3").to(dtype)
        assert use_fast_path(model)
        decoder = FastDecoder(model)
        found = [decoder.prefill([([2, 3] * 40, [[], [], [4] * 70]), ([5], [[]]), ([6] * 64, [[7], []])])]
        for step in range(130):
            if step == 60:
                decoder.keep([5, 4, 2])
                found.append(decoder.prefill([([8] * 200, [[], [9] * 64, []])]))
            found.append(decoder.decode([2 + (step + row) % 30 for row in range(6)]))
        return torch.cat(found).float()

    caplog.set_level("INFO")
    ours = logits()
    assert "slower" not in caplog.text
    monkeypatch.setenv("CC", "/no/compiler")
    monkeypatch.setattr(kernel, "_compile", functools.cache(kernel._compile.__wrapped__))
    error = (logits() - ours).norm(dim=1) / ours.norm(dim=1)
    assert error.max() < (1e-5 if dtype == torch.float32 else 0.1) and "slower" in caplog.text


@pytest.mark.parametrize("lengths", [(9, 9, 9), (9, 4, 7), (1, 1, 300), (600, 5)])
def test_attention_in_bfloat16_is_precise_even_for_large_scores(lengths):
    segments = [Segment([0] * 20), *(Segment([0] * length, 0) for length in lengths), Segment([0] * 6)]
    torch.manual_seed(0)
    inputs = [
        (torch.randn(1, heads, 26 + sum(lengths), 16) + shift).bfloat16() for heads, shift in ((4, 6), (2, 6), (2, 0))
    ]
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        query, key, value = (each.detach().to(dtype).requires_grad_() for each in inputs)
        (output := PackedAttention(segments)(query, key, value, 0.1)).square().sum().backward()
        results.append([each.float() for each in (output, key.grad, value.grad)])
    assert all((found - expected).norm() < 0.02 * expected.norm() for expected, found in zip(*results, strict=True))


@pytest.mark.parametrize("name", FAST | PLAIN)
def test_the_path_is_chosen_by_architecture_and_the_log_says_why(name, caplog):
    assert use_fast_path(tiny_model(name)) == (name in FAST)
    assert ("takes the plain path" in caplog.text) == (name in PLAIN)


@pytest.mark.parametrize("name", FAST)
def test_greedy_replies_are_those_of_generate(name):
    replies, reference = run(decoder_for(name), work := requests(temperature=0)), tiny_model(name)
    for request, tokens in zip(work, replies, strict=True):
        ids = torch.tensor([request.prompt])
        expected = reference.generate(ids, do_sample=False, max_new_tokens=request.max_new_tokens)
        assert tokens[0] == expected[0, len(request.prompt) :].tolist()


def test_a_reply_depends_on_its_seed_and_not_on_its_neighbours():
    together = run(decoder_for("llama"), requests(), max_rows=64)
    assert together == run(decoder_for("llama"), requests(), max_rows=1)
    assert len({tuple(tokens) for tokens in together[0]}) == 4


def test_each_prompt_is_computed_once_and_finished_rows_cost_nothing():
    model, widths = tiny_model(), []
    use_fast_path(model)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].numel()))
    replies = run(FastDecoder(model), work := requests(), end_tokens=range(10))
    fed_back = sum(len(tokens) - 1 for group in replies for tokens in group)
    assert sum(widths) == sum(len(request.prompt) for request in work) + fed_back


def test_a_cancelled_request_frees_its_rows():
    scheduler = Scheduler(max_rows=2)
    scheduler.use(Weights(0, decoder_for("llama"), ()))
    scheduler.add(abandoned := Request([2], 2, 400, 1.0, 0))
    scheduler.add(waiting := Request([2], 2, 1, 1.0, 0))
    scheduler.step()
    abandoned.cancelled = True
    assert scheduler.step() + scheduler.step() == [waiting]


@pytest.mark.parametrize("name", ["llama", "gpt2", "sliding window"])
@torch.no_grad()
def test_replies_go_on_under_new_weights_as_a_cold_engine_would(name):
    scheduler, work = Scheduler(max_rows=64), requests()
    scheduler.use(Weights(3, decoder_for(name), (EOS,)))
    for request in work:
        scheduler.add(request)
    for _ in range(8):
        scheduler.step()
    drawn = [[len(reply.tokens) for reply in request.replies] for request in work]
    scheduler.use(Weights(4, decoder_for(name, seed=1), (EOS,)))
    while not scheduler.idle:
        scheduler.step()

    assert work[0].versions == {3, 4} and work[1].versions == {3}
    models = tiny_model(name), tiny_model(name, seed=1)
    for request, counts in zip(work, drawn, strict=True):
        for reply, count in zip(request.replies, counts, strict=True):
            old, new = (plain_logprobs(model, request.prompt + reply.tokens)[-len(reply.tokens) :] for model in models)
            assert reply.logprobs == pytest.approx([*old[:count].tolist(), *new[count:].tolist()], abs=2e-4)


def test_sampling_follows_the_distribution_and_never_picks_an_impossible_token():
    probabilities = torch.tensor([0, 0.1, 0, 0.6, 0.3, 0])
    uniforms = [n / 1000 for n in range(1000)] + [1 - 1e-16]
    tokens, _ = sample(probabilities.log().expand(1001, -1), [1.0] * 1001, uniforms)
    assert Counter(tokens) == pytest.approx({1: 100, 3: 600, 4: 300}, abs=2)


def test_greedy_and_sampled_rows_share_a_batch():
    tokens, logprobs = sample(torch.tensor([[0.0, 1.0], [0.0, 1.0]]), [0.0, 1.0], [0.0, 0.0])
    assert tokens == [1, 0] and logprobs == pytest.approx([0, -1.31326], abs=1e-4)


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "kept"),
    [(1, 0.6, 0, [1, 3]), (1, 1, 3, [0, 1, 3]), (1, 0.6, 2, [1]), (1, 0, 0, [1]), (0.1, 0.9, 0, [1])],
)
def test_top_k_and_top_p_keep_the_likeliest_tokens(temperature, top_p, top_k, kept):
    logits = torch.tensor([[0.15, 0.5, 0.05, 0.3]]).log()
    assert cut_off(logits, [temperature], [top_p], [top_k])[0].isfinite().nonzero()[:, 0].tolist() == kept


def test_a_cut_off_applies_to_its_own_request_alone():
    expected = run(decoder_for("llama"), requests())
    work = requests()
    work[0].top_k = 1
    assert run(decoder_for("llama"), work)[1:] == expected[1:]
    assert {value for reply in work[0].replies for value in reply.logprobs} == {0}
