"""Cases worked out by hand. 8,000 kbit/s is 1,000 bytes a millisecond, and a first response begins after 3 trips."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pagepush.clients import Client, clients
from pagepush.language import SLOTS, VOCABULARY, Phrasebook
from pagepush.manifest import read_manifest
from pagepush.policies import Action, at_random, everything
from pagepush.simulator import load_ms
from support.pages import PAGES, page

CLIENT = Client(bandwidth_kbps=8000, latency_ms=100)
BACK = Client(bandwidth_kbps=8000, latency_ms=100, cache_age_s=60)
CHAIN = page({"type": "script", "size": 2000, "cpu_ms": 30}, {"parent": 1, "size": 4000}, size=1000)
CACHED = page({"size": 5000, "cache_s": 61}, size=5000)
ELSEWHERE = page({"url": "https://b.test/1", "size": 1000}, size=1000, cpu_ms=50)
CACHED_SCRIPT = page({"type": "script", "cache_s": 99, "cpu_ms": 40}, {"parent": 1, "size": 1000})


@pytest.mark.parametrize(
    ("manifest", "client", "policy", "expected"),
    [
        (page(size=10_000, server_ms=20, cpu_ms=5), CLIENT, [], 300 + 20 + 10 + 5),
        (page(cpu_ms=5), Client(bandwidth_kbps=8000, latency_ms=100, cpu_slowdown=4), [], 300 + 20),
        # Windows of 14,600 and 29,200 bytes take a trip each, and leave 6,200.
        (page(size=50_000), CLIENT, [], 300 + 100 + 100 + 6.2),
        # With a trip shorter than the first window, only the bandwidth counts.
        (page(size=50_000), Client(bandwidth_kbps=8000, latency_ms=10), [], 30 + 50),
        (CHAIN, CLIENT, [], 300 + 1 + 100 + 2 + 30 + 100 + 4),
        # Asked for at 300, the image is flowing when the script begins at 401, and halves its rate.
        (CHAIN, CLIENT, [Action("preload", 0, 2)], 300 + 1 + 100 + 2 * 2 + 30),
        # Three responses share the link until the page is in, then two until the script is.
        (CHAIN, CLIENT, [Action("push", 0, 1), Action("push", 0, 2)], 300 + 3 + 2 + 30),
        (ELSEWHERE, CLIENT, [], 300 + 1 + 50 + 300 + 1),
        (ELSEWHERE, CLIENT, [Action("preload", 0, 1)], 300 + 300 + 1),
        (page(*[{"type": "script", "cpu_ms": 30}] * 2), CLIENT, [], 400 + 30 + 30),
        (CACHED, CLIENT, [], 300 + 5 + 100 + 5),
        (CACHED, BACK, [], 300 + 5),
        (CACHED, BACK, [Action("push", 0, 1)], 300 + 10),
        (page({"size": 5000, "cache_s": 60}), BACK, [], 300 + 100 + 5),
        (CACHED_SCRIPT, BACK, [Action("push", 1, 2)], 300 + 40 + 100 + 1),
        (CACHED_SCRIPT, BACK, [Action("preload", 1, 2)], 300 + 100 + 1),
    ],
)
def test_load_times(manifest, client, policy, expected):
    assert load_ms(manifest, client, policy) == pytest.approx(expected)


def test_what_is_below_the_fold_counts_only_by_taking_bandwidth():
    manifest = page({"size": 2000, "above_fold": True}, {"size": 9000})
    assert load_ms(manifest, CLIENT, objective="above-fold") == pytest.approx(400 + 4)
    assert load_ms(manifest, CLIENT) == pytest.approx(400 + 11)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(0, 10**6), st.floats(1, 1e8), st.floats(0, 60_000))
def test_every_load_ends_and_none_beats_the_link(seed, bandwidth, latency):
    numbers = random.Random(seed)
    rows = [
        {
            "parent": numbers.randrange(id),
            "url": f"https://{numbers.choice('ab')}.test/{id}",
            "size": numbers.choice([0, 1, 14_600, 10**5, 1 << 32]),
            "cpu_ms": numbers.choice([0, 20]),
        }
        for id in range(1, numbers.randrange(2, 20))
    ]
    manifest = page(*rows)
    time = load_ms(manifest, Client(bandwidth_kbps=bandwidth, latency_ms=latency), at_random(manifest, numbers))
    assert time >= (3 * latency + sum(row["size"] for row in rows) * 8 / bandwidth) * (1 - 1e-6)


@pytest.mark.parametrize("file", sorted(PAGES.iterdir()), ids=lambda file: file.stem)
def test_any_reply_is_a_legal_policy_and_the_fixed_rules_can_be_said(file):
    book, numbers = Phrasebook(manifest := read_manifest(file)), random.Random(0)
    near_misses = [[word for word in VOCABULARY if word.startswith(f"#{slot}:")] for slot in range(SLOTS)]
    replies = [" ".join(numbers.choice([*words, *VOCABULARY[:3]]) for words in near_misses) for _ in range(50)]
    policy = [action for reply in replies for action in book.policy(reply)]
    assert {action.kind for action in policy} == {"push", "preload"}
    for kind, source, target in policy:
        group = manifest.group_of[target]
        assert source < target
        assert manifest.group_of[source].trainable
        assert kind == "preload" or manifest.group_of[source] is group
    for kind in ("push", "preload"):
        assert book.policy(book.reply(everything(manifest, kind))) == everything(manifest, kind)
    assert set(book.prompt(BACK).split()) <= set(VOCABULARY)


def test_what_can_only_be_pushed_gets_a_slot():
    book = Phrasebook(page({}, {}, url="https://b.test/"))  # only the images' domain is trainable
    assert book.policy("#0:push1") == [Action("push", 1, 2)]


def test_on_a_large_page_the_deepest_resources_get_the_slots():
    book = Phrasebook(page(*[{}] * 200, {"parent": 1}))
    assert len(book.choices) == SLOTS
    assert book.policy("<end> " * (SLOTS - 1) + f"#{SLOTS - 1}:preload2") == [Action("preload", 1, 201)]


def test_held_out_clients_are_not_trained_on_even_as_a_prompt():
    seen, unseen = ({Phrasebook(CHAIN).prompt(client) for client in clients(held_out=kept)} for kept in (False, True))
    assert len(seen) == 4 * len(unseen)
    assert not seen & unseen
