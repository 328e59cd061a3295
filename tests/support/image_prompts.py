"""Prompts with pictures, made and scored by transformers alone."""

import hashlib

import numpy as np
import torch

from support.vision import IMAGE_TOKEN, seeing_processor
from tercet.images import pictures
from tercet.records.experience import PlacedImage
from tercet_explorer.engine.base import Request


class Prompt:
    """Text and pictures, as the real processor makes them."""

    def __init__(self, name, *parts):
        processor, files = seeing_processor(name), [part for part in parts if isinstance(part, bytes)]
        messages = [{"role": "user", "content": [as_content(part) for part in parts]}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        images = [[pictures.decode(file) for file in files]] if files else None
        self.inputs = dict(processor(images=images, text=[text], add_special_tokens=False, return_tensors="pt"))
        self.tokens = self.inputs["input_ids"][0].tolist()
        self.images, placeholders = [], np.flatnonzero(np.array(self.tokens) == IMAGE_TOKEN)
        for file in files:
            alone = processor(images=[[pictures.decode(file)]], text=[processor.image_token], return_tensors="pt")
            count = int((alone["input_ids"] == IMAGE_TOKEN).sum())
            self.images.append(PlacedImage(hashlib.sha256(file).hexdigest(), int(placeholders[0]), count, file))
            placeholders = placeholders[count:]

    def request(self, samples=3, seed=0):
        request = Request(self.tokens, samples, 20, 1.0, seed)
        request.images = self.images
        return request

    def logprobs(self, model, reply):
        """By the model's own forward pass."""
        inputs = {name: value for name, value in self.inputs.items() if name != "attention_mask"}
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(reply)))
        logits = model(**inputs | {"input_ids": torch.tensor([self.tokens + reply])}).logits[0]
        return logits[len(self.tokens) - 1 : -1].log_softmax(-1)[range(len(reply)), reply]


def as_content(part):
    return {"type": "image"} if isinstance(part, bytes) else {"type": "text", "text": part}
