"""The scheduler and both decoders, against plain transformers."""

import pytest
import torch

from support.decoding import decoder_for, finish, gaps_to, requests, run, scheduler_for, tokens_fed, tokens_of
from support.models import EOS, FAST, PLAIN, plain_logprobs, tiny_model
from tercet.models.transfers import Download
from tercet_explorer.engine.base import LengthLimitError, Request
from tercet_explorer.engine.torch.scheduler import Weights


def without_graphs(decoder):
    """A replayed pass runs no hooks."""
    decoder.runner.graphs = None
    return decoder


@pytest.mark.parametrize("temperature", [0.6, 1.5])
@pytest.mark.parametrize("name", FAST | PLAIN)
def test_logprobs_are_those_of_plain_transformers(name, temperature):
    run(decoder_for(name), work := requests(temperature))
    assert gaps_to(tiny_model(name), work).max() < 2e-4
    for request in work:
        for reply in request.replies:
            assert EOS not in reply.tokens[:-1]
            assert reply.finish_reason == ("stop" if reply.tokens[-1] == EOS else "length")
            assert reply.finish_reason == "stop" or len(reply.tokens) == request.max_new_tokens


@pytest.mark.parametrize("name", FAST)
def test_greedy_replies_are_those_of_generate(name):
    replies, reference = run(decoder_for(name), work := requests(temperature=0)), tiny_model(name)
    for request, tokens in zip(work, replies, strict=True):
        ids = torch.tensor([request.prompt])
        mask = torch.ones_like(ids)
        expected = reference.generate(ids, attention_mask=mask, do_sample=False, max_new_tokens=request.max_new_tokens)
        assert tokens[0] == expected[0, len(request.prompt) :].tolist()


@pytest.mark.parametrize("name", ["llama", "some windows", "hybrid", "plain"])
def test_a_reply_depends_on_its_seed_and_not_on_its_neighbours_or_the_engines_sizes(name):
    together = run(decoder_for(name, rows=64), requests())
    assert together == run(decoder_for(name, rows=1), requests())
    assert together == run(decoder_for(name, rows=3, slots=300, prefill=7), requests())
    assert together == run(decoder_for(name), requests(), alone=True)
    assert len({tuple(tokens) for tokens in together[0]}) == 4


def test_tokens_that_are_read_a_pass_late_are_the_same(monkeypatch):
    expected = run(decoder_for(rows=3), requests(), end_tokens=range(4))
    monkeypatch.setattr(Download, "has_arrived", lambda _: False)
    assert run(decoder_for(rows=3), requests(), end_tokens=range(4)) == expected


def test_each_prompt_is_computed_once_and_finished_rows_cost_nothing(monkeypatch):
    monkeypatch.setattr(Download, "has_arrived", lambda _: True)
    sizes = tokens_fed(decoder := without_graphs(decoder_for()))
    replies = run(decoder, work := requests(), end_tokens=range(10))
    assert all(request.prefilled_tokens + request.cached_tokens == len(request.prompt) for request in work)
    # Each reply is fed its prompt's last token, and all of its own but the last.
    fed = sum(len(tokens) for group in replies for tokens in group)
    assert sum(sizes) == sum(request.prefilled_tokens - 1 for request in work) + fed


def test_prompts_that_arrive_together_share_their_prefix_in_one_pass():
    sizes = tokens_fed(decoder := without_graphs(decoder_for()))
    work = [Request([5] * 100 + [10 + number] * 5, 2, 3, 1.0, number) for number in range(4)]
    scheduler = scheduler_for(decoder)
    for request in work:
        scheduler.add(request)
    finish(scheduler)
    assert sizes[:2] == [100 + 4 * 4, 8] and [request.cached_tokens for request in work] == [0, 100, 100, 100]
    assert gaps_to(tiny_model(), work).max() < 2e-4


def test_a_turn_prefills_only_what_is_new_unless_each_request_is_decoded_alone():
    for alone in (False, True):
        scheduler, prompt, turns = scheduler_for(decoder_for(), (), alone=alone), [2] * 20, []
        for seed in range(30):
            scheduler.add(turn := Request(prompt, 1, 6, 1.0, seed))
            finish(scheduler)
            prompt = prompt + turn.replies[0].tokens + [3, 4, 5]
            turns.append(turn)
        expected = sum(len(turn.prompt) for turn in turns) if alone else 20 + 29 * 4
        assert sum(turn.prefilled_tokens for turn in turns) == expected and gaps_to(tiny_model(), turns).max() < 2e-4


def test_a_long_prompt_is_prefilled_in_chunks_while_others_go_on():
    sizes = tokens_fed(decoder := without_graphs(decoder_for("sliding window", prefill=64)))
    scheduler, work = scheduler_for(decoder, ()), [Request([2], 1, 20, 1.0, 0), Request([3, 4] * 100, 2, 4, 1.0, 1)]
    for request in work:
        scheduler.add(request)
    finish(scheduler)
    assert sizes[:8] == [64, 1, 64, 1, 64, 1, 7, 3] and gaps_to(tiny_model("sliding window"), work).max() < 2e-4


def test_when_the_cache_is_full_the_youngest_rows_wait_and_go_on_as_if_they_had_not():
    def work():
        return [Request([2 + number] * 20, 2, 150, 1.0, number) for number in range(3)]

    decoder, crowded = decoder_for(slots=400), work()
    assert run(decoder, crowded, ()) == run(decoder_for(), work(), ())
    assert crowded[0].prefilled_tokens == 20 < crowded[-1].prefilled_tokens and decoder.room == 400


@pytest.mark.parametrize("name", ["llama", "plain"])
def test_what_the_cache_can_never_hold_is_refused_or_cut_short_and_the_others_are_served(name, caplog):
    work = [Request([2] * 300, 2, 5, 1.0, 0), Request([3] * 290, 3, 50, 1.0, 0), Request([4], 2, 5, 1.0, 0)]
    replies = run(decoder_for(name, slots=300), work, ())
    assert isinstance(work[0].refusal, LengthLimitError) and "memory for 300" in str(work[0].refusal)
    assert [[len(tokens) for tokens in group] for group in replies] == [[0, 0], [10, 10, 10], [5, 5]]
    assert "A reply was cut short" in caplog.text


def fail_above(model, most_tokens):
    def hook(_, inputs):
        if inputs[0].numel() > most_tokens:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model.get_input_embeddings().register_forward_pre_hook(hook)


def test_running_out_of_memory_halves_the_passes_and_changes_no_token(caplog):
    def work():
        return [Request([2 + number] * 90, 30, 6, 1.0, number) for number in range(2)]

    decoder = without_graphs(decoder_for(rows=64))
    fail_above(decoder.runner.model, 40)
    assert run(decoder, work()) == run(decoder_for(), work()) and "Out of memory while sampling" in caplog.text


def test_a_request_that_runs_out_of_memory_even_alone_is_refused():
    decoder = decoder_for("plain")
    fail_above(decoder._model, 100)
    work = [Request([2] * 10, 2, 9, 1.0, 0), Request([3] * 200, 2, 9, 1.0, 1), Request([4] * 60, 2, 9, 1.0, 2)]
    replies = run(decoder, work, ())
    assert "even alone" in str(work[1].refusal) and [len(group[1]) for group in replies] == [9, 0, 9]
    assert gaps_to(tiny_model("plain"), work[::2]).max() < 2e-4


def test_a_cancelled_request_frees_its_rows():
    scheduler = scheduler_for(decoder := decoder_for(rows=2), ())
    scheduler.add(abandoned := Request([2], 2, 400, 1.0, 0))
    scheduler.add(waiting := Request([2], 2, 1, 1.0, 0))
    scheduler.step()
    scheduler.cancel(abandoned)
    assert scheduler.step() + scheduler.step() == [waiting] and decoder.room == 4096


@pytest.mark.parametrize(("alone", "order"), [(False, [0, 3, 1, 2]), (True, [0, 1, 2, 3])])
def test_an_urgent_request_gets_the_next_rows_unless_each_request_is_decoded_alone(alone, order):
    work = [Request([2, 3 + seed], 2, 5, 1.0, seed) for seed in range(4)]
    work[3].urgent = True
    scheduler = scheduler_for(decoder_for(rows=2), (), alone=alone)
    for request in work:
        scheduler.add(request)
        scheduler.step()
    assert finish(scheduler) == [work[index] for index in order]


@pytest.mark.parametrize("name", ["llama", "gpt2", "sliding window", "hybrid", "plain"])
@torch.no_grad()
def test_replies_go_on_under_new_weights_as_a_cold_engine_would(name):
    scheduler, work = scheduler_for(decoder_for(name, rows=64), ()), requests()
    for request in work:
        scheduler.add(request)
    for _ in range(8):
        scheduler.step()
    scheduler.use(None)
    drawn = [[len(tokens) for tokens in group] for group in tokens_of(work)]
    scheduler.use(Weights(4, decoder_for(name, seed=1), (EOS,)))
    finish(scheduler)

    assert work[0].versions == {0, 4} and work[1].versions == {0}
    models = tiny_model(name), tiny_model(name, seed=1)
    for request, counts in zip(work, drawn, strict=True):
        for reply, count in zip(request.replies, counts, strict=True):
            old, new = (plain_logprobs(model, request.prompt + reply.tokens)[-len(reply.tokens) :] for model in models)
            assert reply.logprobs == pytest.approx([*old[:count].tolist(), *new[count:].tolist()], abs=2e-4)


def test_a_cut_off_applies_to_its_own_request_alone():
    expected = run(decoder_for(), requests())
    work = requests()
    work[3].top_k = 1
    found = run(decoder_for(), work)
    assert found[:3] + found[4:] == expected[:3] + expected[4:]
    assert [value for reply in work[3].replies for value in reply.logprobs if abs(value) > 1e-6] == []
