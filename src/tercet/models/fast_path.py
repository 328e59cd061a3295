"""Find out whether a model can take the fast path, and what its attention layers ask for."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tercet.errors import first_line
from tercet.models import CausalLM
from tercet.models.attention import IMPLEMENTATION, Attend, AttentionLayer, run_layers
from tercet.models.backends.portable import PortableAttention
from tercet.models.loading import layer_configs, vocab_size
from tercet.models.speedups import relative_error
from tercet.models.transfers import upload
from tercet.models.trees import lay_out, positions_of, sort_key

log = logging.getLogger(__name__)

_UNDESCRIBED_OPTIONS = ("position_bias", "head_mask")  # of attention, which `AttentionLayer` has no field for
_LOGIT_SCALES = ("logits_scaling", "logit_scale", "lm_head_multiplier")
_TRIAL_TOKENS = 4  # in the trial's prompt, and in each of its two endings
# The relative error in the trial's logits that rounding can explain.
_FLOAT32_TOLERANCE = 1e-3
_HALF_TOLERANCE = 0.05


def use_fast_path(model: CausalLM) -> bool:
    """Switch the model to our attention if that reproduces it exactly. Otherwise say why not, and leave it alone."""
    original = model.config._attn_implementation
    obstacle = _obstacle_in_config(model) or _obstacle_in_practice(model)
    if obstacle:
        model.set_attn_implementation(original)
        log.warning(
            "%s runs with its own attention and shares no prompts between replies, which is exact but slower: %s.",
            type(model).__name__,
            obstacle,
        )
    return not obstacle


def foresees_plain_path(model: CausalLM) -> bool:
    """Guess from a model without weights whether `use_fast_path` would turn it down."""
    config = layer_configs(model)[0]
    scales_logits = any(getattr(config, name, None) not in (None, 1) for name in _LOGIT_SCALES)
    caps_scores = bool(getattr(config, "attn_logit_softcapping", None))
    has_sinks = any(name.endswith(".sinks") for name, _ in model.named_parameters())
    return scales_logits or caps_scores or has_sinks or _obstacle_in_config(model) is not None


def _obstacle_in_config(model: CausalLM) -> str | None:
    """Why a model's config rules out the fast path, or None. A short trial would not reveal these causes."""
    config = layer_configs(model)[0]
    kinds = set(getattr(config, "layer_types", None) or ())
    if other := kinds - {"full_attention", "sliding_attention"}:
        return f"it has {min(other)} layers"
    if not kinds and getattr(config, "attention_chunk_size", None):
        return "it attends in chunks"
    if getattr(config, "final_logit_softcapping", None):
        return "it caps its logits"
    if getattr(model, "_is_stateful", False):
        return "it has recurrent layers"
    if _rope_types(config) & {"dynamic", "longrope"}:
        return "its position encoding depends on the longest sequence in a batch"
    return None if model.is_backend_compatible() else "its attention cannot be replaced"


def _rope_types(config: Any) -> set[str | None]:
    """The kinds of rotary encoding in a config, which has one set of settings or one for each kind of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    return {part.get("rope_type") for part in (settings, *settings.values()) if isinstance(part, dict)}


@torch.no_grad()
def _obstacle_in_practice(model: CausalLM) -> str | None:
    """Why a trial rules out the fast path, or None. It finds scaled logits, and tokens that mix outside attention.

    The trial scores two endings of one prompt, both apart and as a prefix tree. If all is well, each attention module
    is left with its description, as `tercet_layer`.
    """
    ids = np.random.default_rng(0).integers(vocab_size(model), size=3 * _TRIAL_TOKENS)
    prompt, *endings = np.split(ids, 3)
    sequences = sorted((np.concatenate([prompt, ending]) for ending in endings), key=sort_key)
    device, tree = model.device, lay_out(sequences)
    expected = model(input_ids=upload(np.stack(sequences), device), use_cache=False).logits.float()
    survey = _Survey(PortableAttention(tree.segments, device))
    try:
        model.set_attn_implementation(IMPLEMENTATION)
        hidden = run_layers(model, upload(tree.tokens, device), upload(positions_of(tree.segments), device), survey)
        found = model.get_output_embeddings()(hidden[upload(np.stack(tree.places), device)]).float()
        # In the tree, the last ending lies behind the other one, which it must not see.
        error = relative_error([found[-1, _TRIAL_TOKENS:]], [expected[-1, _TRIAL_TOKENS:]])
    except Exception as problem:  # unknown model code can fail in any way, and the plain path still serves it
        return first_line(problem)
    tolerance = _FLOAT32_TOLERANCE if model.dtype == torch.float32 else _HALF_TOLERANCE
    if not error < tolerance:  # true for NaN too
        return "packing changes its logits"
    if not survey.layers:
        return "its attention cannot be replaced"
    if not _windows_agree(model, list(survey.layers.values())):
        return "it has a sliding window that its attention is not told of"
    for module, layer in survey.layers.items():
        module.tercet_layer = layer
    model.base_model.warn_if_padding_and_no_attention_mask = _has_no_padding
    return None


def _has_no_padding(*_: object) -> None:
    """Replaces a check of some models', which would wait for the device in every pass to look for padding."""


def _windows_agree(model: CausalLM, layers: list[AttentionLayer]) -> bool:
    """Whether the layers name the windows that the config gives their masks. A trial is too short to reach one."""
    configs = layer_configs(model)
    kinds = getattr(configs[0], "layer_types", None) or ["sliding_attention"] * len(configs)
    expected: list[int | None] = []
    for config, kind in zip(configs, kinds, strict=False):
        window = getattr(config, "sliding_window", None) if kind == "sliding_attention" else None
        expected.append(window or None)
    found = [layer.window for layer in layers]
    return found == expected or not any(found + expected)


class _Survey:
    """Attention for a trial pass, which describes each layer that calls it."""

    def __init__(self, attend: Attend) -> None:
        self._attend = attend
        self.layers: dict[Any, AttentionLayer] = {}  # by module
        self._keys: list[Tensor] = []  # of each cache

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        if module in self.layers:
            raise NotImplementedError("it runs a layer more than once")
        layer = AttentionLayer(
            cache=self._cache_of(key),
            heads=query.shape[1],
            kv_heads=key.shape[1],
            key_dim=key.shape[2],
            value_dim=value.shape[2],
            scale=options.get("scaling") or query.shape[2] ** -0.5,
            window=options.get("sliding_window") or None,
            cap=options.get("softcap"),
            sinks=options.get("s_aux", options.get("sinks")),
        )
        if layer.cap is not None:
            raise NotImplementedError("it caps its attention scores")
        if layer.sinks is not None:
            raise NotImplementedError("it has attention sinks")
        for name in _UNDESCRIBED_OPTIONS:
            if options.get(name) is not None:
                raise NotImplementedError(f"its attention uses {name}")
        self.layers[module] = layer
        return self._attend(layer, query, key, value)

    def _cache_of(self, key: Tensor) -> int:
        """The number of a layer's KV cache. One that is handed an earlier layer's very keys shares that layer's."""
        for number, earlier in enumerate(self._keys):
            if earlier.data_ptr() == key.data_ptr():
                return number
        self._keys.append(key)
        return len(self._keys) - 1
