"""Tiny checkpoints whose class has a vision tower."""

import copy

import torch
import transformers

from support.models import _SMALL, _TOWER, FAST, MIXED, VOCABULARY, tiny_tokenizer

_LLAMA = _SMALL | FAST["llama"][1]
_HYBRID = _SMALL | MIXED["hybrid experts"][1]
_HYBRID["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
_PATCHES = _TOWER | {"image_size": 28, "patch_size": 14}
WITH_TOWERS = {
    "qwen3_5": {"text_config": _HYBRID, "vision_config": _QWEN_TOWER},
    "qwen3_5_moe": {"text_config": _HYBRID, "vision_config": _QWEN_TOWER},
    "gemma3": MIXED["vision tower"][1],
    "gemma4": {
        "text_config": _SMALL | FAST["shared caches"][1],
        "vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    },
    "mistral3": {
        "text_config": _LLAMA | {"model_type": "mistral"},
        "vision_config": _PATCHES | {"model_type": "pixtral", "head_dim": 8},
    },
    "idefics3": {"text_config": _LLAMA, "vision_config": _PATCHES, "pad_token_id": 1, "image_token_id": VOCABULARY},
}


def save_with_tower(folder, kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(WITH_TOWERS[kind]))
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
