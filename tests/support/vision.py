"""Tiny models that see images, with their real processors, and pictures to show them."""

import base64
import io
import random

import torch
import transformers
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tercet.images.processor import without_video

SEEING = ("qwen3_5", "gemma3", "idefics3")
_PROCESSOR_OF = {"qwen3_vl": "qwen3_5"}
BOS, EOS = 0, 1

_ROLES = ["<s>", "</s>", "<user>", "<assistant>", "<system>", "<tool>"]
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_IMAGE_TOKENS = {
    "qwen3_5": ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>", "<|endoftext|>"],
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES],
}
IMAGE_TOKEN = len(_ROLES)  # the id of each model's placeholder
_MARKERS = {
    "qwen3_5": "<|vision_start|><|image_pad|><|vision_end|>",
    "gemma3": "<start_of_image>",
    "idefics3": "<image>",
}
_TEMPLATE = (
    "<s>{% for message in messages %}<{{ message.role }}>{{ '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<assistant>{{ '\\n' }}{% endif %}"
)
# Two line breaks are one token, so a prompt cannot be tokenized apart from the text around an image.
_MERGES = [("Ċ", "Ċ"), ("h", "e"), ("l", "l")]
_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
    "initializer_range": 0.2,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 32, "initializer_range": 0.2}
_SIGLIP = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}


class _Video(dict):
    """What is saved for Qwen's video processor, which cannot be made without torchvision."""

    _auto_class = None

    def __init__(self):
        super().__init__(video_processor_type="Qwen3VLVideoProcessor")


def picture(seed=0, size=(24, 16), format="PNG"):
    """The file of a small picture. Each seed gives another."""
    numbers = random.Random(seed)
    image = Image.new("RGB", size, tuple(numbers.randbytes(3)))
    for _ in range(4):
        left, top = numbers.randrange(size[0]), numbers.randrange(size[1])
        ImageDraw.Draw(image).rectangle([left, top, left + 8, top + 8], tuple(numbers.randbytes(3)))
    file = io.BytesIO()
    image.save(file, format)
    return file.getvalue()


def seeing_tokenizer(name):
    name = _PROCESSOR_OF.get(name, name)
    special = [*_ROLES, *_IMAGE_TOKENS[name]]
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in _MERGES)]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, _MERGES))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special)
    named = {}
    if name == "gemma3":
        named = dict(zip(("image_token", "boi_token", "eoi_token"), _IMAGE_TOKENS[name], strict=True))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>", **named
    )


def seeing_processor(name):
    """The real processor. Qwen's gives more tokens to a larger picture, and Idefics3's cuts a picture into tiles."""
    name = _PROCESSOR_OF.get(name, name)
    parts = {"tokenizer": seeing_tokenizer(name), "chat_template": _TEMPLATE.replace("MARKER", _MARKERS[name])}
    if name == "qwen3_5":
        size = {"shortest_edge": 16 * 16, "longest_edge": 48 * 48}
        images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size)
        return without_video(transformers.Qwen3VLProcessor)(image_processor=images, video_processor=_Video(), **parts)
    if name == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        return transformers.Gemma3Processor(image_processor=images, image_seq_length=4, **parts)
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    return transformers.Idefics3Processor(image_processor=images, image_seq_len=4, **parts)


def seeing_model(name, seed=0, **text_settings):
    torch.manual_seed(seed)
    text = _TEXT | {"vocab_size": len(seeing_tokenizer(name))} | text_settings
    config = transformers.AutoConfig.for_model(name, initializer_range=0.2, **_SETTINGS[name](text))
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    if name == "gemma3":  # it starts as zeros, with which every picture would look the same
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    return model


def save_seeing(folder, name="qwen3_5"):
    seeing_model(name).save_pretrained(folder)
    seeing_processor(name).save_pretrained(folder)
    return folder


def _qwen3_5(text):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    hybrid = {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "rope_parameters": rope | {"mrope_interleaved": True},
    }
    tower = {"depth": 1, "num_heads": 2, "patch_size": 4, "out_hidden_size": 32, "num_position_embeddings": 16}
    return {
        "text_config": text | hybrid,
        "vision_config": _TOWER | tower,
        "image_token_id": IMAGE_TOKEN,
        "video_token_id": IMAGE_TOKEN + 1,
        "vision_start_token_id": IMAGE_TOKEN + 2,
        "vision_end_token_id": IMAGE_TOKEN + 3,
    }


def _qwen3_vl(text):
    """Its tower also adds to the outputs of the first language layers."""
    settings = _qwen3_5(text)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    settings["vision_config"] |= {"depth": 2, "deepstack_visual_indexes": [0, 1]}
    return settings | {"text_config": text | {"rope_parameters": rope}}


def _gemma3(text):
    kinds = ["sliding_attention", "full_attention"]
    return {
        "text_config": text | {"sliding_window": 12, "layer_types": kinds, "query_pre_attn_scalar": 16},
        "vision_config": _SIGLIP | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE_TOKEN,
        "boi_token_index": IMAGE_TOKEN + 1,
        "eoi_token_index": IMAGE_TOKEN + 2,
    }


def _idefics3(text):
    return {
        "text_config": text | {"model_type": "llama"},
        "vision_config": dict(_SIGLIP),
        "image_token_id": IMAGE_TOKEN,
        "pad_token_id": EOS,
    }


_SETTINGS = {"qwen3_5": _qwen3_5, "qwen3_vl": _qwen3_vl, "gemma3": _gemma3, "idefics3": _idefics3}


def as_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_part(data):
    return {"type": "image_url", "image_url": {"url": as_url(data)}}


def text_part(text):
    return {"type": "text", "text": text}
