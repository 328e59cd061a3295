"""Sampling from a model with recurrent layers, whose states cannot be shared or cut back as keys and values can."""

import random

import pytest

from support.decoding import decoder_for, finish, gaps_to, run, scheduler_for, tokens_fed
from support.models import tiny_model
from tercet.models.memory import SPARE_STATES
from tercet.models.transfers import Download
from tercet_explorer.engine.base import Request
from tercet_explorer.engine.torch import hybrid, pooled


def test_a_system_prompt_is_computed_twice_and_a_prompt_once_for_all_of_its_replies():
    decoder = decoder_for("hybrid")
    decoder.runner.graphs = None
    sizes, scheduler = tokens_fed(decoder), scheduler_for(decoder)
    work = [Request([5, 6] * 50 + [10 + number] * 5, 2, 3, 1.0, number) for number in range(4)]
    for request in work:
        scheduler.add(request)
    finish(scheduler)
    # Only the second prompt shows where prompts part, and so where a state is worth keeping.
    assert sizes[:2] == [2 * 100 + 4 * 4, 8] and [request.cached_tokens for request in work] == [0, 0, 100, 100]
    assert gaps_to(tiny_model("hybrid"), work).max() < 2e-4


@pytest.mark.parametrize("is_late", [False, True])
def test_a_turn_goes_on_from_the_state_that_the_last_one_left(is_late, monkeypatch):
    monkeypatch.setattr(Download, "has_arrived", lambda _: not is_late)
    scheduler, prompt, turns = scheduler_for(decoder_for("hybrid"), range(6)), [7] * 20, []
    for seed in range(12):
        scheduler.add(turn := Request(prompt, 1, 9, 1.0, seed))
        finish(scheduler)
        prompt = prompt + turn.replies[0].tokens + [8, 9, 10]
        turns.append(turn)
    assert all(turn.prefilled_tokens <= 4 for turn in turns[1:]) and gaps_to(tiny_model("hybrid"), turns).max() < 2e-4


@pytest.mark.parametrize("seed", range(6))
def test_replies_are_a_cold_engines_however_short_states_and_slots_are(seed, monkeypatch):
    monkeypatch.setattr(pooled, "_HEADROOM", 1)
    monkeypatch.setattr(hybrid, "_LEAST_BRANCH", 2)
    monkeypatch.setattr(Download, "has_arrived", lambda _: seed % 2)
    decoder = decoder_for("hybrid", rows=4, slots=48, prefill=9, spare_states=SPARE_STATES + seed // 2 * 3)
    numbers, scheduler, work = random.Random(seed), scheduler_for(decoder, range(3)), []
    for number in range(25):
        earlier = [request.prompt + reply.tokens for request in work for reply in request.replies]
        start = numbers.choice([[], *earlier])[: numbers.randrange(20)]
        added = numbers.choices([3, 4], k=numbers.randrange(1, 12))
        work.append(Request(start + added, numbers.randrange(1, 6), numbers.randrange(1, 16), 1.0, number))
        scheduler.add(work[-1])
        for _ in range(numbers.randrange(12)):
            scheduler.step()
    finish(scheduler)
    assert decoder.room == 48 and decoder.states.room == decoder.sizes.states
    assert sum(request.cached_tokens for request in work) > 0 and gaps_to(tiny_model("hybrid"), work).max() < 2e-4


def test_rows_that_wait_for_room_go_on_as_if_they_had_not():
    def work():
        return [Request([2 + number] * 20, 2, 150, 1.0, number) for number in range(3)]

    assert run(decoder_for("hybrid", slots=400), work(), ()) == run(decoder_for("hybrid"), work(), ())
