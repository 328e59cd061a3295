"""Put a row's images into its messages, where TRL and verl would."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tercet.config import Config
from tercet.config.data import Source
from tercet.data import media, row_images
from tercet.data.cells import parsed
from tercet.data.layouts import Layout
from tercet.data.messages import Message, Messages, Prompt, as_messages
from tercet.data.repeats import Replies
from tercet.data.row_images import Unreadable
from tercet.data.rows import Row, fold
from tercet.errors import TercetError
from tercet.images import parts, pictures, sources
from tercet.images.checkpoint import why_blind
from tercet.images.pictures import ImageError, Picture

MARKER = "<image>"  # verl's and LLaVA's, in the text
_MAIN_COLUMNS = ("images", "image")
_BARE = {"type": "image"}


class IllustratedText(list[Message]):
    """The message that a text prompt and its images make. Rewards are still given the text."""

    text: str


class Illustrator:
    """Reads the images of one source's rows, and places them. Raises TercetError for any that cannot be used."""

    def __init__(self, config: Config, source: Source, worded: set[str]) -> None:
        """`worded` are the columns that the source's template puts in the prompt, as text."""
        self._config, self._source, self._worded = config, source, worded

    def read_columns(self, row: Row) -> Row:
        """A row with a `Picture` for each image in its columns, such as those that `tasks.map` has made."""
        read: Row = {}
        for name in self.columns_of(row):
            hint = f' If the text is enough, have `tasks.map` return {{"{name}": None}}.'
            self._check_sight(f"the column '{name}'", hint)
            found = [self._read(source, f"the column '{name}'") for source in row_images.listed(row[name])]
            is_one = len(found) == 1 and not isinstance(parsed(row[name]), list)
            read[name] = found[0] if is_one else found
        return row | read if read else row

    def columns_of(self, row: Row) -> list[str]:
        """The columns that hold images."""
        return [
            name
            for name, value in row.items()
            if fold(str(name)) not in self._worded and row_images.holds_images(name, value, self._folder)
        ]

    def task(self, layout: Layout, prompt: Prompt) -> Prompt:
        """A task's prompt with its images."""
        shown = self._shown(layout)
        if not (shown or _has_images(prompt)):
            return prompt
        messages = self._placed(self._as_messages(prompt), shown)
        if isinstance(prompt, list):
            return messages
        illustrated = IllustratedText(messages)
        illustrated.text = prompt
        return illustrated

    def demonstration(self, layout: Layout, prompt: Prompt, replies: Replies) -> tuple[Prompt, Replies]:
        """A prompt and its replies with their images. A reply may be a whole conversation, and so have some."""
        shown = self._shown(layout)
        if not (shown or any(map(_has_images, (prompt, *replies.values())))):
            return prompt, replies
        asked = self._as_messages(prompt) if prompt else []
        illustrated: Replies = {}
        for role, reply in replies.items():
            whole = self._placed([*asked, *reply] if isinstance(reply, list) else asked, shown)
            prompt = whole[: len(asked)] or ""
            illustrated[role] = whole[len(asked) :] if isinstance(reply, list) else reply
        return prompt, illustrated

    @cached_property
    def _folder(self) -> Path:
        """Where relative paths start."""
        path = self._source.path or Path(self._source.dataset or "").absolute()
        return next(folder for folder in (path, *path.parents) if folder.is_dir())

    @cached_property
    def _blindness(self) -> str | None:
        return why_blind(self._config.model)

    def _check_sight(self, holder: str, hint: str = "") -> None:
        if self._blindness:
            raise TercetError(f"{holder} holds an image, and {self._blindness}.{hint}")

    def _read(self, source: Any, holder: str) -> Picture:
        inner = source.get("image") if isinstance(source, dict) else source
        try:
            if isinstance(inner, Unreadable):
                raise ImageError(inner.reason)
            return sources.read(source, self._folder)
        except ImageError as error:
            raise TercetError(f"{holder}: {error}.") from None

    def _shown(self, layout: Layout) -> list[Picture]:
        """The images for the model: those of `images` or `image`, or else of every column that has any."""
        columns = self.columns_of(layout.row)
        main = [name for wanted in _MAIN_COLUMNS for name in columns if fold(str(name)) == wanted]
        return [picture for name in main[:1] or columns for picture in row_images.listed(layout.take(name))]

    def _as_messages(self, prompt: Prompt) -> Messages:
        if isinstance(prompt, str) and not self._config.tasks.chat:
            raise TercetError("it has an image, which only a chat template can place, and `tasks.chat` is false.")
        return as_messages(prompt)

    def _placed(self, messages: Messages, shown: Sequence[Picture]) -> Messages:
        """Messages with a data URL for each image: their own, and the row's in the places that are marked for them."""
        self._check_sight("a message")
        messages = [_with_fields_as_parts(message) for message in messages]
        own = [self._read(part, "a message") for part in parts.images_in(messages) if not sources.is_bare(part)]
        if shown and not _count_bare(messages):
            messages = [_with_markers_as_parts(message) for message in messages]
        if not _count_bare(messages):
            shown = [picture for picture in shown if picture not in own]  # some sets have each image in both places
            messages = _with_leading_parts(messages, len(shown))
        if (places := _count_bare(messages)) != len(shown):
            marked, given = _counted(places, "place"), _counted(len(shown), "image")
            raise TercetError(f"its prompt marks {marked} for images, and its columns have {given}.")
        try:
            pictures.check_totals([picture.data or b"" for picture in (*own, *shown)])
        except ImageError as error:
            raise TercetError(f"{error}.") from None
        of_messages, of_columns = iter(own), iter(shown)
        placed: Messages = parts.replaced(
            messages, lambda part: parts.as_openai(next(of_columns if sources.is_bare(part) else of_messages))
        )
        return placed


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _has_images(prompt: Prompt) -> bool:
    return isinstance(prompt, list) and (bool(parts.images_in(prompt)) or any(map(_image_fields, prompt)))


def _count_bare(messages: Messages) -> int:
    return sum(map(sources.is_bare, parts.images_in(messages)))


def _content_parts(message: Message) -> list[Any]:
    return parts.as_parts(message.get("content"))


def _image_fields(message: Message) -> list[str]:
    return [name for name, value in message.items() if name != "content" and media.holds_images(name, value)]


def _with_fields_as_parts(message: Message) -> Message:
    """A message with the images of its own `images` field, which Ollama's layout has, before its text."""
    names = _image_fields(message)
    if not names:
        return message
    images = [{"type": "image", "image": source} for name in names for source in row_images.listed(message[name])]
    fields = {name: value for name, value in message.items() if name not in names}
    return fields | {"content": [*images, *_content_parts(message)]}


def _with_markers_as_parts(message: Message) -> Message:
    """A message with a bare part for each marker in its text. In the assistant's words, a marker is only text."""
    if message["role"] == "assistant":
        return message
    content = [piece for part in _content_parts(message) for piece in _split_at_markers(part)]
    return message | {"content": content} if any(part is _BARE for part in content) else message


def _split_at_markers(part: Any) -> Iterator[Any]:
    text = part.get("text") if isinstance(part, dict) else part
    if not (isinstance(text, str) and MARKER in text):
        yield part
        return
    for place, piece in enumerate(text.split(MARKER)):
        if place:
            yield _BARE
        if piece:
            yield {"type": "text", "text": piece}


def _with_leading_parts(messages: Messages, count: int) -> Messages:
    """Messages with some bare parts before the user's first words."""
    if not count:
        return messages
    for place, message in enumerate(messages):
        if message["role"] == "user":
            first = message | {"content": [*[_BARE] * count, *_content_parts(message)]}
            return [*messages[:place], first, *messages[place + 1 :]]
    raise TercetError("it has an image, and no message from the user to put it in.")
