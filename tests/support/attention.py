"""Attention by its definition, in float64, and the cases that back ends are held to."""

import dataclasses

import numpy as np
import torch

from tercet.models.attention import AttentionLayer
from tercet.models.speedups import relative_error
from tercet.models.trees import lay_out
from tercet_explorer.engine.torch.kernels.interface import LayerCache, Places

LAYERS = {
    "grouped heads": AttentionLayer(0, 12, 2, 128, 128, 0.09),
    "a window": AttentionLayer(0, 4, 1, 256, 256, 0.06, window=70),
    "odd sizes": AttentionLayer(0, 9, 3, 80, 80, 0.1, window=1),
    "narrow heads": AttentionLayer(0, 2, 2, 8, 8, 0.3, window=33),
    "narrower values": AttentionLayer(0, 2, 1, 48, 32, 0.2),
    "values that fill no vector": AttentionLayer(0, 2, 1, 32, 18, 0.2),
    "a cap": AttentionLayer(0, 4, 2, 16, 16, 0.5, window=50, cap=2.0),
    "a cap that is far off": AttentionLayer(0, 2, 1, 16, 16, 0.25, cap=50.0),
    "sinks": AttentionLayer(0, 4, 2, 64, 64, 0.125, window=40, sinks=torch.tensor([-2.0, 0.5, 3.0, 9.0])),
}
FLASH_LAYERS = [name for name, layer in LAYERS.items() if layer.key_dim == layer.value_dim]


def by_definition(layer, query, keys, values):
    """The queries are the last of one sequence's positions."""
    keys, values = (tensor.double().repeat_interleave(layer.heads // layer.kv_heads, 1) for tensor in (keys, values))
    behind = torch.arange(len(keys) - len(query), len(keys))[:, None] - torch.arange(len(keys))
    scores = torch.einsum("qhd,khd->hqk", query.double(), keys) * layer.scale
    if layer.cap:
        scores = layer.cap * torch.tanh(scores / layer.cap)
    scores = scores.masked_fill((behind < 0) | (behind >= (layer.window or len(keys))), -torch.inf)
    totals = scores.logsumexp(-1, keepdim=True)
    if layer.sinks is not None:
        totals = torch.logaddexp(totals, layer.sinks.double()[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - totals).exp(), values)


def on_device(layer, device):
    return layer if layer.sinks is None else dataclasses.replace(layer, sinks=layer.sinks.to(device))


def kernel_error(kernel, layer, lengths, device="cpu", dtype=torch.float32):
    """Rows lie in shuffled slots, the longest two share a prefix, and every slot that is not in use holds NaN."""
    torch.manual_seed(0)
    count, longest = len(lengths), max(lengths)
    table, rows = torch.randperm(count * longest).view(count, longest), torch.arange(count).flip(0)
    table[rows[-1], : lengths[-2] // 2] = table[rows[-2], : lengths[-2] // 2]
    positions = torch.tensor(lengths) - 1
    slots = table[rows, positions]
    keys, values = (
        torch.randn(count * longest, layer.kv_heads, dim).to(dtype) for dim in (layer.key_dim, layer.value_dim)
    )
    query = torch.randn(layer.heads, count, layer.key_dim).to(dtype).transpose(0, 1)
    in_rows = [table[row, :length] for row, length in zip(rows, lengths, strict=True)]
    expected = [by_definition(layer, query[[token]], keys[own], values[own]) for token, own in enumerate(in_rows)]

    is_stored = torch.zeros(len(keys), 1, 1, dtype=torch.bool)
    is_stored[torch.cat([own[:-1] for own in in_rows])] = True
    cache = LayerCache(*(tensor.where(is_stored, torch.nan).to(device) for tensor in (keys, values)))
    places = Places(*(tensor.to(device) for tensor in (table.int(), rows, positions, slots)), longest)
    layer = on_device(layer, device)
    found = kernel(layer, query.to(device), keys[slots].to(device), values[slots].to(device), cache, places)
    assert torch.equal(cache.keys.cpu()[slots], keys[slots]) and torch.equal(cache.values.cpu()[slots], values[slots])
    return relative_error(found.cpu()[:, None], expected)


def random_tree(seed, longest=90):
    """Sequences that branch off each other anywhere, so that some repeat another, or end inside one."""
    numbers = np.random.default_rng(seed)
    sequences = [numbers.integers(1000, size=numbers.integers(1, longest))]
    for _ in range(numbers.integers(1, 12)):
        parent = sequences[numbers.integers(len(sequences))]
        added = numbers.integers(1000, size=numbers.choice([0, 1, 1, 7, longest]))
        sequences.append(np.concatenate([parent[: numbers.integers(not len(added), len(parent) + 1)], added]))
    return sequences


def tree_error(backend, layer, sequences, device="cpu", dtype=torch.float32, shift=0, compared=(0, 1, 2, 3)):
    """Of the output and the three gradients, against each sequence attended by itself."""
    torch.manual_seed(0)
    tree = lay_out(sequences)
    shapes = (layer.heads, layer.key_dim), (layer.kv_heads, layer.key_dim), (layer.kv_heads, layer.value_dim)
    shifts = shift, shift, 0
    inputs = [(torch.randn(len(tree.tokens), *shape) + by).to(dtype) for shape, by in zip(shapes, shifts, strict=True)]
    slopes = [torch.randn(len(places), layer.heads, layer.value_dim) for places in tree.places]

    def with_gradients(outputs, inputs):
        total = sum((output.cpu() * slope).sum() for output, slope in zip(outputs, slopes, strict=True))
        return [result.cpu() for result in (torch.cat(outputs), *torch.autograd.grad(total, inputs))]

    exact = [tensor.double().requires_grad_() for tensor in inputs]
    expected = [by_definition(layer, *(tensor[places] for tensor in exact)) for places in tree.places]
    ours = [tensor.to(device).requires_grad_() for tensor in inputs]
    output = backend(tree.segments, torch.device(device))(on_device(layer, device), *ours).float()
    found = with_gradients([output[places] for places in tree.places], ours)
    wanted = with_gradients(expected, exact)
    if layer.window == 1:  # a token sees only itself, so queries and keys have no gradient to compare with
        compared = (0, 3)
    return relative_error([found[number] for number in compared], [wanted[number] for number in compared])
