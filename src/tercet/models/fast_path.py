"""Find out whether a model can take the fast path, and make it ready for that."""

import logging
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from tercet.errors import first_line
from tercet.models import CausalLM, head, recurrent, routing
from tercet.models.attention import IMPLEMENTATION, AttentionLayer, attention_of, run_layers, set_attention
from tercet.models.loading import layer_configs, vocab_size
from tercet.models.plain_path import check_causal
from tercet.models.speedups import relative_error
from tercet.models.survey import Survey
from tercet.models.transfers import upload
from tercet.models.trees import cut_at_branches, lay_out, positions_of, sort_key

log = logging.getLogger(__name__)

_ATTENTION_KINDS = {"full_attention", "sliding_attention"}
_RECURRENT_KINDS = {"linear_attention", "conv"}
_TRIAL_TOKENS = 4  # in the trial's prompt, and in each of its two endings
_FIRST_ENDING = slice(_TRIAL_TOKENS, 2 * _TRIAL_TOKENS)  # places in the trial's tree
_LAST_ENDING = slice(2 * _TRIAL_TOKENS, None)
# The relative error in the trial's logits that rounding can explain.
_FLOAT32_TOLERANCE = 1e-3
_HALF_TOLERANCE = 0.15  # it can tip a router towards other experts


def use_fast_path(model: CausalLM) -> bool:
    """Switch the model to our attention if that reproduces it exactly. Otherwise say why not, and leave it alone."""
    obstacle = foreseen_obstacle(model) or _try_fast_path(model)
    if obstacle:
        check_causal(model)
        log.warning(
            "%s runs with its own attention and shares no prompts between replies, which is exact but slower: %s.",
            type(model).__name__,
            obstacle,
        )
    return not obstacle


def foreseen_obstacle(model: CausalLM) -> str | None:
    """Why a model's config or code rules out the fast path, or None. It needs no weights."""
    config = layer_configs(model)[0]
    kinds = set(getattr(config, "layer_types", None) or ())
    is_hybrid = bool(recurrent.recurrent_modules(model))
    if recurrent.has_other_recurrence(model) or (getattr(model, "_is_stateful", False) and not is_hybrid):
        return "it has recurrent layers other than Gated DeltaNet"
    if other := kinds - _ATTENTION_KINDS - (_RECURRENT_KINDS if is_hybrid else set()):
        return f"it has {min(other)} layers"
    if not kinds and getattr(config, "attention_chunk_size", None):
        return "it attends in chunks"
    if _rope_types(config) & {"dynamic", "longrope"}:
        return "its position encoding depends on the longest sequence in a batch"
    return None if model._can_set_attn_implementation() else "its attention cannot be replaced"


def _rope_types(config: Any) -> set[str | None]:
    """The kinds of rotary encoding in a config, which has one set of settings or one for each kind of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    return {part.get("rope_type") for part in (settings, *settings.values()) if isinstance(part, dict)}


@torch.no_grad()
def _try_fast_path(model: CausalLM) -> str | None:
    """Put the model on the fast path if it passes a trial. Otherwise put it back, and return the reason."""
    own_attention = attention_of(model)
    hooks = recurrent.hook(model)
    try:
        survey = _trial(model, own_attention)
    except Exception as problem:  # unknown model code can fail in any way, and the plain path still serves it
        for hook in hooks:
            hook.remove()
        set_attention(model, own_attention)
        return first_line(problem)
    survey.label_modules()
    routing.hook(model)
    model.base_model.warn_if_padding_and_no_attention_mask = _has_no_padding
    return None


def _trial(model: CausalLM, own_attention: str) -> Survey:
    """Score two endings of one prompt, both as a prefix tree and apart. Raises unless the logits agree."""
    ids = np.random.default_rng(0).integers(vocab_size(model), size=3 * _TRIAL_TOKENS)
    prompt, *endings = np.split(ids, 3)
    endings[1][0] = (endings[0][0] + 1) % vocab_size(model)  # so that they part at once
    sequences = sorted((np.concatenate([prompt, ending]) for ending in endings), key=sort_key)
    device, tree = model.device, lay_out(sequences)
    segments = cut_at_branches(tree.segments)
    tokens, positions = upload(np.stack([tree.tokens, positions_of(segments)]), device)
    is_hybrid = bool(recurrent.recurrent_modules(model))

    def run(survey: Survey) -> Any:
        return run_layers(model, tokens, positions, survey.attend, tercet_recurrence=survey if is_hybrid else None)

    set_attention(model, IMPLEMENTATION)
    survey = Survey(segments, device)
    output = run(survey)
    layers = list(survey.layers.values())
    if not layers:
        raise NotImplementedError("its attention cannot be replaced")
    if not _windows_agree(model, layers):
        raise NotImplementedError("it has a sliding window that its attention is not told of")
    # In the tree, the last ending lies behind the other one. NaN there shows any leak, however faint.
    with model.get_input_embeddings().register_forward_hook(_spoil_first_ending):
        if run(Survey(segments, device)).last_hidden_state[0, _LAST_ENDING].isnan().any():
            raise NotImplementedError("it mixes tokens outside its attention")
    head.study(model, output)
    found = head.logits_of(model, output.last_hidden_state[0, _LAST_ENDING])

    # transformers' default attention leaves out a cap on the scores.
    set_attention(model, "eager" if any(layer.cap for layer in layers) else own_attention)
    expected = _own_logits(model, upload(sequences[-1], device))[_TRIAL_TOKENS:]
    set_attention(model, IMPLEMENTATION)
    tolerance = _FLOAT32_TOLERANCE if model.dtype == torch.float32 else _HALF_TOLERANCE
    if not relative_error([found], [expected]) < tolerance:  # true for NaN too
        raise NotImplementedError("packing changes its logits")
    return survey


def _own_logits(model: CausalLM, tokens: Tensor) -> Tensor:
    """One sequence's logits by the model's own code, without its warnings about kernels that we will not need."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.ERROR)
    try:
        logits: Tensor = model(input_ids=tokens[None], use_cache=False).logits[0]
    finally:
        transformers.logging.set_verbosity(verbosity)
    return logits


def _spoil_first_ending(_module: Any, _tokens: Any, embeddings: Tensor) -> None:
    embeddings[..., _FIRST_ENDING, :] = torch.nan


def _has_no_padding(*_: object) -> None:
    """Replaces a check of some models', which would wait for the device in every pass to look for padding."""


def _windows_agree(model: CausalLM, layers: list[AttentionLayer]) -> bool:
    """Whether the layers name the windows that the config gives their masks. A trial is too short to reach one."""
    configs = layer_configs(model)
    kinds = getattr(configs[0], "layer_types", None) or ["sliding_attention"] * len(configs)
    expected: list[int | None] = []
    for config, kind in zip(configs, kinds, strict=False):
        if kind in _ATTENTION_KINDS:
            window = getattr(config, "sliding_window", None) if kind == "sliding_attention" else None
            expected.append(window or None)
    found = [layer.window for layer in layers]
    return found == expected or not any(found + expected)
