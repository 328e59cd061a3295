"""Trials of a model on the plain path, which runs code that nothing else has checked."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tercet.errors import TercetError, first_line
from tercet.models import CausalLM
from tercet.models.loading import vocab_size
from tercet.models.logits import forward_at
from tercet.models.speedups import model_tolerance, relative_error
from tercet.models.transfers import upload

log = logging.getLogger(__name__)

_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params", "state")
_PROMPT_TOKENS, _ENDING_TOKENS = 6, 3
_FLOAT32_TOLERANCE = 1e-4  # for two passes of one shape, which round nearly alike


@torch.no_grad()
def check_causal(model: CausalLM) -> None:
    """Raise unless the model predicts the next token from text alone, and only from the tokens before it."""
    name, ids = type(model).__name__, _trial_ids(model)
    in_prompt = torch.arange(_PROMPT_TOKENS, device=model.device)
    try:
        prompt_logits = [forward_at(model, in_prompt, input_ids=row[None], use_cache=False)[0] for row in ids]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # unknown model code can fail in any way
        raise TercetError(f"{name} cannot be run as a language model on text: {first_line(error)}") from None
    tolerance = _FLOAT32_TOLERANCE if model.dtype == torch.float32 else model_tolerance(model.dtype)
    if relative_error(prompt_logits[:1], prompt_logits[1:]) > tolerance:
        raise TercetError(f"{name} is not a causal language model: a token's logits depend on the tokens after it.")


@torch.no_grad()
def has_working_cache(model: CausalLM) -> bool:
    """Whether decoding from the model's own cache gives the logits of a whole pass. If not, a warning says why."""
    ids = _trial_ids(model)
    expected, _ = forward_at(model, None, input_ids=ids, use_cache=False)
    try:
        error = relative_error([_decoded_logits(model, ids)], [expected])
        problem = "its cache changes its logits" if error > model_tolerance(model.dtype) else None
    except Exception as failure:  # unknown model code can fail in any way
        problem = first_line(failure)
    if problem:
        name = type(model).__name__
        log.warning(
            "%s computes its whole sequence again for each token, which is exact but slower: %s.", name, problem
        )
    return not problem


def cache_in(output: Any) -> dict[str, Any]:
    """The cache in a model's output, under the keyword that its next pass takes it by."""
    for keyword in _CACHE_KEYWORDS:
        if keyword in output:
            return {keyword: output[keyword]}
    raise NotImplementedError("it returns no cache to decode from")


def _decoded_logits(model: CausalLM, ids: Tensor) -> Tensor:
    """The last token's logits, from the prompt in one pass and the rest one token at a time."""
    logits, output = forward_at(model, None, input_ids=ids[:, :_PROMPT_TOKENS], use_cache=True)
    for tokens in ids[:, _PROMPT_TOKENS:].split(1, dim=1):
        logits, output = forward_at(model, None, input_ids=tokens, use_cache=True, **cache_in(output))
    return logits


def _trial_ids(model: CausalLM) -> Tensor:
    """One prompt with two endings: [2, tokens]."""
    ids = np.random.default_rng(0).integers(vocab_size(model), size=(2, _PROMPT_TOKENS + _ENDING_TOKENS))
    ids[1, :_PROMPT_TOKENS] = ids[0, :_PROMPT_TOKENS]
    return upload(ids, model.device)
