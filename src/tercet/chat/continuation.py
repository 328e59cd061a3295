"""Build a conversation's next prompt from the ids of its last turn, which tokenizing its text may not give again."""

from collections.abc import Sequence
from dataclasses import dataclass

from tercet.chat.messages import ChatMessage
from tercet.chat.parser import ParsedReply
from tercet.chat.renderer import Chat
from tercet.chat.special_tokens import BREAK
from tercet.data.tasks import Tools
from tercet.images.pictures import Picture


@dataclass(frozen=True)
class PastTurn:
    """A turn of the assistant's, as it was sampled or taught."""

    prompt: str
    prompt_tokens: Sequence[int]
    tokens: Sequence[int]


def next_prompt(
    chat: Chat, text: str, tools: Tools, past: PastTurn | None, images: Sequence[Picture] = ()
) -> list[int]:
    """The ids of a prompt's text. They go on from those of a past turn, as far as the template still writes that."""
    if past and text.startswith(past.prompt):
        rest = text[len(past.prompt) :]
        tokens = _with_whole_reply(chat, past, rest, tools)
        if tokens is None:
            tokens = _with_start_of_reply(chat, past.tokens, rest)
        if tokens is not None and chat.vision.fits([*past.prompt_tokens, *tokens], images):
            return [*past.prompt_tokens, *tokens]
    return chat.encode_rendered(text)


def _with_whole_reply(chat: Chat, past: PastTurn, rest: str, tools: Tools) -> list[int] | None:
    """Ids for `rest` that begin with all those of the past reply, if its first turn says what they say."""
    end = chat.format.end_marks.search(rest)
    if not end:
        return None
    written = rest[: end.start()]
    sampled = chat.read(past.tokens, past.prompt, tools)
    if not _is_kept(sampled, chat.format.read(written + end.group(), past.prompt, tools)):
        return None
    # Encoded behind its end token, as it is in the whole.
    following = chat.encode_rendered(rest[end.start() :])
    if past.tokens[-1] in chat.format.end_tokens:
        return [*past.tokens, *following[len(chat.encode_rendered(end.group())) :]]
    # The reply was cut short, and needs all that closes a turn.
    said = chat.decode(past.tokens, special=True)
    closing = written.removeprefix(said) if written.startswith(said) else chat.format.endings.closer
    return [*past.tokens, *chat.encode_following(closing), *following]


def _is_kept(sampled: ParsedReply, written: ParsedReply) -> bool:
    """Whether the template has written a reply again, apart from its white space and how its calls are spelled."""
    if sampled.is_thinking != written.is_thinking:
        return False
    said, kept = sampled.as_message(), written.as_message()
    # Some templates have no place for text beside calls. Unlike old thinking, it is not meant to be forgotten.
    has_same_answer = _squeezed(kept.content) == _squeezed(said.content) or (bool(kept.calls) and not kept.content)
    return has_same_answer and _gist(kept) == _gist(said)


def _gist(message: ChatMessage) -> object:
    return _squeezed(message.reasoning), message.calls


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _with_start_of_reply(chat: Chat, sampled: Sequence[int], rest: str) -> list[int] | None:
    """Ids for `rest` that begin with as many sampled ones as it spells.

    It does not spell them all if a stop string was cut off, or if the template leaves thinking out.
    """
    kept = sampled[: _longest_start(chat, sampled, rest)]
    after = rest[len(chat.decode(kept, special=True)) :]
    # A reply that spelled the start of a special token by chance must not turn that token into text.
    if not _is_between_added_tokens(chat, rest, len(rest) - len(after)):
        return None
    tokens = [*kept, *chat.encode_following(after)]
    return tokens if chat.decode(tokens, special=True) == rest.replace(BREAK, "") else None


def _is_between_added_tokens(chat: Chat, text: str, place: int) -> bool:
    """Whether a place in a text is not inside the spelling of an added token."""
    for spelling in chat.format.tokens.added:
        start = text.find(spelling, max(0, place - len(spelling) + 1), place + len(spelling) - 1)
        if 0 <= start < place:
            return False
    return True


def _longest_start(chat: Chat, sampled: Sequence[int], text: str) -> int:
    """How many of the tokens the text starts with, by bisection."""
    low, high = 0, len(sampled)
    while low < high:
        middle = (low + high + 1) // 2
        if text.startswith(chat.decode(sampled[:middle], special=True)):
            low = middle
        else:
            high = middle - 1
    return low
