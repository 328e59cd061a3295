"""Prompts with images as vLLM takes them: with one marker for each image, which it expands itself."""

import base64
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from tercet.config.model import ModelConfig
from tercet.images import pictures
from tercet.images.processor import Processor
from tercet.records.experience import PlacedImage


class ImagePrompt(NamedTuple):
    marked: list[int]
    expanded: list[int]  # what vLLM has to make of `marked`
    images: list[tuple[str, str]]  # the hash and a data URL of each, in order


class ImagePrompts:
    """Undoes what the model's processor has done to a prompt. Its calls block."""

    def __init__(self, config: ModelConfig) -> None:
        self._config = config

    def of(self, prompt: Sequence[int], images: Sequence[PlacedImage]) -> ImagePrompt:
        marked: list[int] = []
        position, space_after = 0, ""
        for image in images:
            text = self._processor.expansion(image.digest, image.data or b"").text
            core = self._encode(text.strip())
            start = image.start - core.index(self._processor.image_token)
            before = self._without_start(list(prompt[position:start]), space_after)
            marked += self._without_end(before, text.removesuffix(text.lstrip()))
            marked += self._encode(self._processor.marker)
            position, space_after = start + len(core), text.removeprefix(text.rstrip())
        marked += self._without_start(list(prompt[position:]), space_after)
        # As PNG files of what the trainer sees, so that vLLM's own way of decoding cannot differ.
        files = {image.digest: pictures.encode(pictures.decode(image.data or b"")) for image in images}
        return ImagePrompt(marked, list(prompt), [(image.digest, _png_url(files[image.digest])) for image in images])

    # Gemma's processor puts line breaks around an image, and one token may have both those and the prompt's own.

    def _without_start(self, tokens: list[int], space: str) -> list[int]:
        text, taken = "", 0
        while len(text) < len(space) and taken < len(tokens):
            taken += 1
            text = self._processor.tokenizer.decode(tokens[:taken])
        return self._encode(text.removeprefix(space)) + tokens[taken:]

    def _without_end(self, tokens: list[int], space: str) -> list[int]:
        text, kept = "", len(tokens)
        while len(text) < len(space) and kept:
            kept -= 1
            text = self._processor.tokenizer.decode(tokens[kept:])
        return tokens[:kept] + self._encode(text.removesuffix(space))

    def _encode(self, text: str) -> list[int]:
        return list(self._processor.tokenizer.encode(text, add_special_tokens=False)) if text else []

    @cached_property
    def _processor(self) -> Processor:
        return Processor(self._config)


def _png_url(data: bytes) -> str:
    """Not `pictures.data_url`, whose limit a JPEG may pass once it is a PNG."""
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"
