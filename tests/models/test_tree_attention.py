"""Prefix trees, and each way to attend over them, against whole sequences in float64."""

import dataclasses

import numpy as np
import pytest
import torch

import standins
from support.attention import FLASH_LAYERS, LAYERS, random_tree, tree_error
from support.models import FAST, PLAIN, tiny_model
from tercet.models.attention import AttentionLayer, attention_layers
from tercet.models.backends import choice, flash
from tercet.models.backends.flash import FlashAttention
from tercet.models.backends.portable import PortableAttention
from tercet.models.fast_path import use_fast_path
from tercet.models.trees import lay_out, positions_of

BACKENDS = [PortableAttention, FlashAttention]


@pytest.mark.parametrize("seed", range(30))
def test_a_tree_holds_each_distinct_prefix_once_and_spells_every_sequence(seed):
    tree = lay_out(sequences := random_tree(seed))
    prefixes = {tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence) + 1)}
    assert len(tree.tokens) == len(prefixes)
    for sequence, places in zip(sequences, tree.places, strict=True):
        assert np.array_equal(tree.tokens[places], sequence)
        assert positions_of(tree.segments)[places].tolist() == list(range(len(sequence)))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", FLASH_LAYERS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_outputs_and_gradients_are_those_of_whole_sequences(backend, name, seed):
    standins.install_flash()
    assert tree_error(backend, LAYERS[name], random_tree(seed)) < 1e-5


@pytest.mark.parametrize("name", ["narrow heads", "narrower values"])
def test_long_segments_and_narrower_values_on_portable_calls(name):
    assert tree_error(PortableAttention, LAYERS[name], random_tree(3, longest=700)) < 1e-5


@pytest.mark.parametrize("lengths", [(9, 9, 9), (9, 4, 7), (1, 1, 300), (600, 5)])
def test_attention_in_bfloat16_is_precise_even_for_large_scores(lengths):
    replies = [np.repeat([0, number + 1], [20, length]) for number, length in enumerate(lengths)]
    layer = AttentionLayer(0, 4, 2, 16, 16, 0.1)
    standins.install_flash()
    for backend in (PortableAttention, FlashAttention):
        assert (
            tree_error(backend, layer, [*replies, np.full(6, 9)], dtype=torch.bfloat16, shift=6, compared=(0, 2, 3))
            < 0.02
        )


@pytest.mark.parametrize("name", FAST | PLAIN)
def test_the_path_is_chosen_by_architecture_and_the_log_says_why(name, caplog):
    assert use_fast_path(tiny_model(name)) == (name in FAST)
    assert ("runs with its own attention" in caplog.text) == (name in PLAIN)


def test_layers_are_described_by_what_they_ask_of_attention():
    assert use_fast_path(model := tiny_model("some windows"))
    assert [(layer.cache, layer.window) for layer in attention_layers(model)] == [(0, 12), (1, None)]
    assert use_fast_path(model := tiny_model("shared caches"))
    assert [layer.cache for layer in attention_layers(model)] == [0, 1, 0, 1]


def test_a_window_that_only_the_mask_knows_of_means_the_plain_path(caplog):
    model = tiny_model("some windows")
    model.model.layers[0].self_attn.sliding_window = None
    assert not use_fast_path(model) and "sliding window" in caplog.text


def test_flash_attention_is_used_only_if_it_passes_its_check(monkeypatch, caplog):
    standins.install_flash()
    use_fast_path(model := tiny_model("sliding window"))
    assert choice.choose_backend(model, torch.bfloat16) is PortableAttention
    monkeypatch.setattr(choice, "has_flash", lambda *_: True)
    assert choice.choose_backend(model, torch.bfloat16) is FlashAttention and not caplog.text
    options = flash._options
    monkeypatch.setattr(flash, "_options", lambda scale, window: options(scale, window // 2))
    assert choice.choose_backend(model, torch.bfloat16) is PortableAttention
    assert "FlashAttention is switched off" in caplog.text and "its result is off by" in caplog.text


@pytest.mark.parametrize("backend", BACKENDS)
def test_long_sequences_under_sinks_and_a_cap(backend):
    standins.install_flash()
    for name in ("sinks", "a cap that is far off"):
        assert tree_error(backend, LAYERS[name], random_tree(3, longest=700)[:3]) < 1e-5


def test_flash_attention_gives_sinks_their_gradient():
    standins.install_flash()
    tree, sinks = lay_out(random_tree(1)), LAYERS["sinks"].sinks.clone().requires_grad_()
    layer = dataclasses.replace(LAYERS["sinks"], sinks=sinks)
    inputs = [torch.randn(len(tree.tokens), heads, 64) for heads in (4, 2, 2)]
    outputs = (backend(tree.segments, torch.device("cpu"))(layer, *inputs) for backend in BACKENDS)
    torch.testing.assert_close(
        *(torch.autograd.grad(output.square().sum(), sinks) for output in outputs), atol=0, rtol=1e-4
    )
