"""Which of transformers' classes a checkpoint is built as: its own, so that what goes in comes out."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from tercet import run_folder
from tercet.models import CausalLM
from tercet.models.source import adapter_weight_names

_NOTE = "model_class.json"
_NOTE_FORMAT = 1
# How an adapter's names begin if its model had no towers around the language model.
_TEXT_ONLY_NAMES = ("base_model.model.model.layers.", "base_model.model.model.embed_tokens.")


def auto_class(settings: Any, *, trust_remote_code: bool, text_only: bool = False) -> Any:
    """The `AutoModel...` that builds a checkpoint as the class that it was saved from.

    `AutoModelForCausalLM` alone would drop the tower of some, such as Qwen3.5, and refuse others, such as Mistral 3.
    With `text_only`, a tower is dropped wherever it would do so.
    """
    _check_trainable(settings)
    own_code = getattr(settings, "auto_map", {}) if trust_remote_code else {}
    causal_name = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(settings.model_type)
    is_saved_as_causal = causal_name in (settings.architectures or ())
    if "AutoModelForCausalLM" in own_code or is_saved_as_causal or (text_only and causal_name):
        return transformers.AutoModelForCausalLM
    sees_images = settings.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if sees_images or "AutoModelForImageTextToText" in own_code:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _check_trainable(settings: Any) -> None:
    """Raise ValueError for a model that transformers would build as a causal one, but that cannot be trained as one."""
    if settings.model_type == "reformer":
        raise ValueError("its reversible layers have a gradient only with dropout on.")
    is_encoder = settings.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if is_encoder and not getattr(settings, "is_decoder", True) and not getattr(settings, "causal", False):
        raise ValueError(f"it is a {settings.model_type} encoder, in which each token also sees those after it.")


def on_meta_device(source: str, revision: str | None, *, trust_remote_code: bool, text_only: bool = False) -> CausalLM:
    """Build a whole model from its config alone, with no memory for its weights."""
    settings = transformers.AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=trust_remote_code)
    auto = auto_class(settings, trust_remote_code=trust_remote_code, text_only=text_only)
    code = {"code_revision": revision} if trust_remote_code and revision else {}
    with torch.device("meta"):
        return auto.from_config(settings, trust_remote_code=trust_remote_code, **code)


def is_for_text_only(adapter: Path | None) -> bool:
    """Whether an adapter was made for a language model without towers. Its names then fit no other class."""
    return adapter is not None and any(name.startswith(_TEXT_ONLY_NAMES) for name in adapter_weight_names(adapter))


def note_rules(run_dir: Path) -> None:
    """Record that a run keeps its model's class and freezes its towers, unless it has begun without doing so."""
    if not (run_dir / _NOTE).exists() and not predates_towers(run_dir):
        run_dir.mkdir(parents=True, exist_ok=True)
        run_folder.replace_text(run_dir / _NOTE, json.dumps({"format": _NOTE_FORMAT}) + "\n")


def predates_towers(run_dir: Path) -> bool:
    """Whether a run began before `note_rules`. Its checkpoints are of a model with no tower, or with a trained one."""
    has_begun = (run_dir / run_folder.TOKENIZER).is_dir() or any(run_dir.glob(f"{run_folder.CHECKPOINTS}/*"))
    return has_begun and not (run_dir / _NOTE).exists()
