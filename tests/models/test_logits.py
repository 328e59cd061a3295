"""The plain path makes the logits of the positions that are wanted, and of no others."""

import pytest
import torch

from support.decoding import decoder_for, run
from support.models import PLAIN, tiny_model
from tercet.models.logits import forward_at
from tercet_explorer.engine.base import Request

TOKENS = torch.arange(2, 22)[None]


class WithoutTheOption(torch.nn.Module):
    """A model whose `forward` has no `logits_to_keep`, as is usual for one that brings its own code."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.get_output_embeddings = inner, inner.get_output_embeddings

    def forward(self, input_ids):
        return self.inner(input_ids=input_ids)


def logit_counts(model):
    """A list that gets the number of positions in each call of the output layer."""
    counts = []
    model.get_output_embeddings().register_forward_hook(lambda _, inputs, logits: counts.append(logits.shape[1]))
    return counts


@torch.no_grad()
@pytest.mark.parametrize("has_option", [True, False])
@pytest.mark.parametrize("positions", [None, [3, 4, 17]])
def test_only_the_wanted_logits_are_made_and_they_are_the_models_own(has_option, positions):
    model = tiny_model("plain")
    expected = model(input_ids=TOKENS).logits[:, positions or [-1]]
    counts = logit_counts(model)
    wanted = torch.tensor(positions) if positions else None
    logits, _ = forward_at(model if has_option else WithoutTheOption(model), wanted, input_ids=TOKENS)
    torch.testing.assert_close(logits, expected)
    assert counts == [expected.shape[1]]


@pytest.mark.parametrize("name", PLAIN)
def test_a_prefill_makes_the_last_tokens_logits_alone(name):
    decoder = decoder_for(name)
    counts = logit_counts(decoder._model)
    run(decoder, [Request([5] * 40, 3, 4, 1.0, 0)], end_tokens=())
    assert set(counts) == {1}
