"""Images as the parts of messages, in the form that each reader wants."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tercet.images import pictures, sources
from tercet.images.pictures import ImageError, Picture

Part = dict[str, Any]
Content = str | list[Part]


def as_openai(picture: Picture) -> Part:
    """The part that workflows get, which any OpenAI client can send on."""
    if picture.data is None:
        return as_named(picture)
    return {"type": "image_url", "image_url": {"url": pictures.data_url(picture.data)}}


def as_named(picture: Picture) -> Part:
    """The part in a call to an explorer, which has the file or can fetch it."""
    return {"type": "image", "digest": picture.digest}


def as_trl(part: Any) -> Any:
    """The part that rewards get, with a Pillow picture."""
    data = sources.read(part).data
    return {"type": "image", "image": pictures.decode(data)} if data else part


def as_parts(content: Any) -> list[Any]:
    """A message's content as a list of parts."""
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": str(content)}] if content not in (None, "") else []


def replaced(prompt: Any, replace: Callable[[Any], Any]) -> Any:
    """Messages with each image part replaced by what `replace` makes of it. Text and other parts stay as they are."""
    if not isinstance(prompt, list):
        return prompt
    return [_with_replaced_content(message, replace) for message in prompt]


def images_in(prompt: Any) -> list[Any]:
    """The image parts of some messages, in order."""
    found: list[Any] = []
    replaced(prompt, found.append)
    return found


def inlined(prompt: Any) -> Any:
    """Messages from the user's code as JSON can hold them: with data URLs for pictures, bytes and `Path`s."""

    def inline(part: Any) -> Any:
        with suppress(TypeError):
            json.dumps(part)
            return part
        return as_openai(sources.read(part))

    return replaced(prompt, inline)


def content_with_images(result: Any) -> list[Part] | None:
    """What a tool or an environment has returned, as a message's parts. None if it holds no image.

    It may be an image, or a list or a dict with images among its items. An image is a picture, the bytes of a file,
    or a part with either or with a data URL.
    """
    if isinstance(result, dict) and not (result.get("type") and sources.is_part(result)):
        images = [value for value in result.values() if _picture_in(value)]
        others = {name: value for name, value in result.items() if not any(value is image for image in images)}
        result = [*images, others] if others else images
    items = result if isinstance(result, list | tuple) else [result]
    found = [_picture_in(item) for item in items]
    if not any(found):
        return None
    return [as_openai(picture) if picture else _as_text(item) for item, picture in zip(items, found, strict=True)]


def _picture_in(item: Any) -> Picture | None:
    if sources.is_in_memory(item):
        return sources.read(item)
    if isinstance(item, bytes) or (sources.is_part(item) and item.get("type") and not item.get("digest")):
        with suppress(ImageError):  # other bytes, or data about an image, such as its URL
            return sources.read(item)
    return None


def _as_text(item: Any) -> Part:
    if isinstance(item, dict) and item.get("type") == "text":
        item = item.get("text")
    return {
        "type": "text",
        "text": item if isinstance(item, str) else json.dumps(item, default=str, ensure_ascii=False),
    }


def _with_replaced_content(holder: Any, replace: Callable[[Any], Any], *, is_result: bool = False) -> Any:
    """A message, or Anthropic's tool result within one, with its image parts replaced."""
    content = holder.get("content") if isinstance(holder, dict) else None
    if sources.is_in_memory(content):
        content = [content]
    if not isinstance(content, list):
        return holder
    parts = []
    for part in content:
        if sources.is_part(part):
            part = replace(part)
        elif isinstance(part, dict) and part.get("type") == "tool_result" and not is_result:
            part = _with_replaced_content(part, replace, is_result=True)
        parts.append(part)
    return holder | {"content": parts}
