"""The gated delta rule by its definition, in float64, and the cases that its kernels are held to."""

import torch

from tercet.models.backends.choice import trial_inputs
from tercet.models.recurrent import DeltaRule
from tercet.models.speedups import relative_error

RULES = {"Qwen3.5's heads": DeltaRule(4, 2, 128, 128), "odd sizes": DeltaRule(3, 3, 12, 40)}


def by_definition(inputs, state):
    """One sequence, a token at a time. Returns its outputs and its last state."""
    outputs = []
    for query, key, value, log_decay, rate in zip(*(tensor.double() for tensor in inputs.tensors()), strict=True):
        query, key = (
            (vector / (vector.square().sum(1, keepdim=True) + 1e-6).sqrt()).repeat_interleave(len(value) // len(key), 0)
            for vector in (query, key)
        )
        state = state * log_decay.exp()[:, None, None]
        missing = value - torch.einsum("hk,hkv->hv", key, state)
        state = state + torch.einsum("h,hk,hv->hkv", rate, key, missing)
        outputs.append(torch.einsum("hk,hkv->hv", query, state) / query.shape[1] ** 0.5)
    return torch.stack(outputs), state


def delta_kernel_error(kernel, rule, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    numbers, states = [4, 0, 2], torch.randn(5, rule.heads, rule.key_dim, rule.value_dim)
    inputs = trial_inputs(rule, len(numbers), torch.device("cpu"), dtype)
    expected_states, expected = states.double(), []
    for row, number in enumerate(numbers):
        output, expected_states[number] = by_definition(
            inputs.map(lambda tensor, row=row: tensor[[row]]), states[number]
        )
        expected.append(output)
    states = states.to(device)
    found = kernel(inputs.map(lambda tensor: tensor.to(device)), states, torch.tensor(numbers, device=device))
    return relative_error([found.cpu(), states.cpu()], [torch.cat(expected), expected_states])
