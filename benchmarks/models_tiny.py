"""Shrink any of transformers' models to a few million random weights, for models_sweep.py.

A head keeps its width, since rotary settings depend on it. All else that has a size gets a small one.
"""

import copy
import traceback
from typing import Any

import torch
import transformers

VOCABULARY = 128
WINDOW = 8  # every window and chunk, so that short sequences reach past them
_HEADS = 2
_LAYERS = 4
_WIDEST_TOWER = 512
_MOST_PARAMETERS = 50_000_000

Settings = dict[str, Any]

_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "depth", "num_blocks")
_WIDTHS = ("hidden_size", "d_model", "n_embd", "emb_dim", "embed_dim", "dim")
_HEAD_COUNTS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads", "attention_heads")
# A setting whose name ends in one of these gets that value, if it is a larger number. The first that fits counts.
_AT_MOST = {
    "vocab_size vocab_size_per_layer_input": VOCABULARY,
    "sliding_window window_size chunk_size sliding_window_size": WINDOW,
    "max_position_embeddings n_positions max_seq_len context_length model_max_length": 256,
    "index_n_heads index_topk": 32,  # with fewer heads, many keys tie at a score of 0
    "per_tok per_token top_k topk moe_k": 2,
    "shared_experts": 1,
    "experts": 4,
    "n_group topk_group n_groups expert_group": 1,
    "codebook_size": 8,
    "base_channels": 32,
    "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size n_inner dff d_inner ff_dim mlp_dim": 64,
    "lora_rank hidden_size_per_layer_input": 32,
    "d_state state_size": 8,
    "linear_num_key_heads linear_num_value_heads linear_num_heads": _HEADS,
    "linear_key_head_dim linear_value_head_dim": 16,
    "first_k_dense_replace num_dense_layers": 1,
    "num_kv_shared_layers num_nextn_predict_layers": 0,
    "encoder_layers": 1,
}
_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# What the rules get wrong, or the defaults leave unset, by the type of a config.
_ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
_HALF_ROPE = {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.5}, "head_dim": 128}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 256, "budget": 8, "compress_ratio": 2}
_BY_HAND: dict[str, Settings] = {
    "apertus1p5": {"image_token_id": 120, "audio_token_id": 121, "image_token_offset": 100, "audio_token_offset": 108},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "blt_local_decoder": {"hidden_size_global": 256},
    "blt_local_encoder": {"hidden_size_global": 256},
    "chameleon": {"vocabulary_map": {"<image>": 127, "IMGIMGAZ": 126}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 10_000.0, "clip_qkv": 8}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", *3 * ["sparse"]], "num_experts_per_tok": 2},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "doge": {"keep_window_size": 256},  # below the length, equal tokens tie for a place in it
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "emu3": {"vocabulary_map": {"<image>": 127, "<|extra_200|>": 126}},
    "glm4v_text": _HALF_ROPE,
    "glm4v_moe_text": _HALF_ROPE,
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "granitemoehybrid": {"layer_types": 2 * ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hunyuan_vl_text": {"head_dim": 128, "rope_parameters": _ROPE | {"mrope_section": [16, 16, 16, 16]}},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"kv_source_layers": None, "index_num_heads": 1, "index_num_local_tokens": WINDOW},
    "lfm2_moe": {"layer_types": 2 * ["conv", "full_attention"]},
    "mistral_large4_text": {"kv_source_layers": None, "indexer_types": None},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 1},
    "qwen4_exp_text": {f"indexer_{name}": value for name, value in _INDEXER.items()},
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "step3p5": {"sliding_window": WINDOW},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": 2 * ["linear_attention", "hybrid"]},
}
# Their forward pass needs an image or another model's states, so it is not tried here.
_NEEDS_MORE_THAN_TEXT = (
    "blip", "blip-2", "gemma4_unified_assistant", "idefics", "instructblip", "instructblipvideo", "kosmos-2", "pi0",
    "pi05", "pix2struct", "pp_formulanet", "t5gemma2", "udop", "vision-encoder-decoder",
)  # fmt: skip


class CannotBuildError(Exception):
    """No small version of a model runs in plain transformers."""


def build(model_type: str, auto_class: Any, **changes: Any) -> Any:
    """A small model that has made a forward pass. Raises CannotBuildError with the first attempt's cause."""
    causes = []
    for is_shallow in (True, False):  # some configs name their layers by number, and so need all of them
        try:
            default = transformers.AutoConfig.for_model(model_type)
            config = type(default)(**_shrunk(default, is_shallow, default.get_text_config(decoder=True)) | changes)
            return _instantiate(config, auto_class)
        except Exception as error:  # transformers fails in every way on a config that does not add up
            place = traceback.extract_tb(error.__traceback__)[-1]
            causes.append(f"{type(error).__name__} in {place.name}: {' '.join(str(error).split())}")
    raise CannotBuildError(causes[0])


@torch.no_grad()
def _instantiate(config: Any, auto_class: Any) -> Any:
    with torch.device("meta"):
        blank = auto_class.from_config(copy.deepcopy(config), attn_implementation="eager")
    if blank.num_parameters() > _MOST_PARAMETERS:
        name, _ = max(blank.named_parameters(), key=lambda named: named[1].numel())
        raise ValueError(f"it still has {blank.num_parameters():,} parameters, the most in {name}")
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    for weight in model.parameters():  # so that no gate is closed and no attention is even
        weight += 0.03 * torch.randn_like(weight)
    if config.model_type in _NEEDS_MORE_THAN_TEXT:
        return model
    logits = model(input_ids=torch.arange(20, 40)[None], use_cache=False).logits
    if not logits.isfinite().all():
        raise ValueError("its logits are not finite")
    return model


def _shrunk(config: Any, is_shallow: bool, text_config: Any) -> Settings:
    """The settings that make a config small. `text_config` is that of the whole model's language model."""
    values = config.to_dict()
    widths = _new_widths(text_config.to_dict())
    own_widths = _new_widths(values)
    changes: Settings = {}
    for name, value in values.items():
        if name in config.sub_configs and isinstance(value, dict):
            part = getattr(config, name)
            changes[name] = {"model_type": part.model_type} | _shrunk_part(part, is_shallow, text_config)
        elif name in _SPECIAL_TOKENS and value is not None:
            changes[name] = _SPECIAL_TOKENS[name]
        elif type(value) is int:
            changes[name] = _shrunk_number(name, value, values, own_widths if name in _WIDTHS else widths | own_widths)
            if config is not text_config and changes[name] > _WIDEST_TOWER and _is_width(name):
                changes[name] = _WIDEST_TOWER
        elif isinstance(value, list) and value and all(type(number) is int for number in value):
            changes[name] = [_shrunk_number(name, number, values, {}) for number in value]
    changes = {name: value for name, value in changes.items() if value != values[name]}
    if is_shallow:
        changes |= _fewer_layers(values | changes, layers=_LAYERS if config is text_config else 1)
    return changes | _mamba_heads(values | changes) | _BY_HAND.get(config.model_type, {})


def _shrunk_part(part: Any, is_shallow: bool, text_config: Any) -> Settings:
    """A sub-config's small settings, with those in which its parent's default differs from its own."""
    own_default = type(part)().to_dict()
    inherited = {name: value for name, value in part.to_dict().items() if own_default.get(name) != value}
    return inherited | _shrunk(part, is_shallow, text_config)


def _new_widths(values: Settings) -> dict[int, int]:
    """A config's hidden size, mapped to that of `_HEADS` heads. Empty if it has none."""
    width, heads = _first(values, _WIDTHS), _first(values, _HEAD_COUNTS)
    if not width:
        return {}
    head_width = width // heads if heads else 32
    return {width: _HEADS * (head_width + head_width % 2)}


def _shrunk_number(name: str, value: int, values: Settings, widths: dict[int, int]) -> int:
    if name.endswith(("key_value_heads", "kv_heads", "kv_n_heads")):
        return _HEADS if value == _first(values, _HEAD_COUNTS) else 1
    if name in _HEAD_COUNTS or name.endswith("attention_heads"):
        return min(value, _HEADS)
    for endings, most in _AT_MOST.items():
        if name.endswith(tuple(endings.split())):
            return min(value, most)
    return widths.get(value, value) if _is_width(name) else value


def _is_width(name: str) -> bool:
    is_of_a_head_or_image = "head" in name or name in ("image_size", "patch_size")
    return not is_of_a_head_or_image and (name in _WIDTHS or name.endswith(("size", "dim", "features", "embeddings")))


def _fewer_layers(values: Settings, layers: int) -> Settings:
    """Keep a few layers, and among them one of each kind."""
    count = _first(values, _LAYER_COUNTS)
    if not count or count <= layers:
        return {}
    lists = {name: value for name, value in values.items() if isinstance(value, list) and len(value) == count}
    kinds = [[value[layer] for value in lists.values()] for layer in range(count)]
    first_of_a_kind = [layer for layer in range(count) if kinds[layer] not in kinds[:layer]]
    by_preference = list(dict.fromkeys([0, count - 1, *first_of_a_kind, *range(count)]))
    kept = sorted(by_preference[:layers])
    changes: Settings = {name: layers for name in _LAYER_COUNTS if values.get(name) == count}
    return changes | {name: [value[layer] for layer in kept] for name, value in lists.items()}


def _mamba_heads(values: Settings) -> Settings:
    """Mamba's heads must add up to its inner width."""
    if "mamba_n_heads" not in values:
        return {}
    inner = values.get("mamba_expand", 2) * values["hidden_size"]
    changes = {"mamba_n_heads": 4, "mamba_d_head": inner // 4, "mamba_d_ssm": inner}
    return {name: value for name, value in changes.items() if name in values}


def _first(values: Settings, names: tuple[str, ...]) -> int | None:
    return next((values[name] for name in names if type(values.get(name)) is int), None)
