"""Given replies as experiences, with a loss on what the assistant says."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from tercet.chat.call_formats import HERMES
from tercet.chat.continuation import PastTurn, next_prompt
from tercet.chat.formats import ChatFormat
from tercet.chat.layout import arranged
from tercet.chat.messages import Call, ChatMessage, check_arguments, read_messages, read_tools
from tercet.chat.parser import ParsedReply
from tercet.chat.renderer import Chat
from tercet.chat.replies import write_reply
from tercet.data.tasks import Demonstration, Messages, Prompt, Tools, as_messages
from tercet.errors import TercetError
from tercet.records.experience import TRAIN_TABLE, Experience, Group, PlacedImage, join_turns

log = logging.getLogger(__name__)

_CONTEXT_CHARS = 64  # of a prompt, on which the tokens of its reply can depend


class RowTooLongError(TercetError):
    """A row has more tokens than the model's context."""


@dataclass
class Lesson:
    """What a row teaches, and where that is not what it says."""

    experiences: list[Experience] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # each the same text for every row that it applies to


def to_group(chat: Chat, context: int | None, row: Demonstration, system: str | None) -> Group:
    """The group, as yet without an id, that a row is trained on as. `context` is the model's, if it has a limit."""
    experiences = encode(chat, row, system)
    length = max(len(experience.tokens) for experience in experiences)
    if context and length > context:
        raise RowTooLongError(f"it has {length:,} tokens; the model's context is {context:,}")
    return Group(experiences, table=TRAIN_TABLE)


def encode(chat: Chat, row: Demonstration, system: str | None) -> list[Experience]:
    """A row's experiences. Each kind of warning is logged for the first row that has it."""
    lesson = lesson_of(chat, row, system)
    for warning in lesson.warnings:
        _warn_once(warning)
    return lesson.experiences


@cache
def _warn_once(warning: str) -> None:
    log.warning("In some rows, %s", warning)


def lesson_of(chat: Chat, row: Demonstration, system: str | None) -> Lesson:
    """Tokenize a row's replies, each as an episode under its role. An empty prompt is part of the replies."""
    prompt, replies, lesson = row.prompt, row.replies, Lesson()
    if not prompt and len(replies) == 2:
        prompt, replies = _split_shared_start(*replies.values())
    if len(replies) == 2:
        lesson.warnings += _doubts_of_pair(*replies.values())
    are_texts = all(isinstance(reply, str) for reply in replies.values())
    if are_texts and isinstance(prompt, list) and prompt and _ends_in_mid_reply(prompt):
        tools = read_tools(row.tools)
        turns = {role: [_continuation(chat, prompt, str(reply), system, tools)] for role, reply in replies.items()}
    elif are_texts and isinstance(prompt, str) and not (prompt and chat.wraps_text):
        turns = {role: [_plain(chat, str(prompt), str(reply), system)] for role, reply in replies.items()}
        if row.tools:
            lesson.warnings.append("`tools` is left out, since the text goes through no chat template.")
    else:
        tools = read_tools(row.tools)
        conversations = {role: _conversation(chat, prompt, reply, system) for role, reply in replies.items()}
        teacher = _Teacher(chat, tools, list(conversations.values()), lesson.warnings)
        turns = {role: teacher.turns(messages) for role, messages in conversations.items()}
    for episode, (role, its_turns) in enumerate(turns.items()):
        for experience in join_turns(its_turns):
            experience.role, experience.episode = role, episode
            lesson.experiences.append(experience)
    lesson.warnings[:] = dict.fromkeys(lesson.warnings)
    return lesson


def _ends_in_mid_reply(prompt: Messages) -> bool:
    return prompt[-1].get("role") == "assistant" and not prompt[-1].get("tool_calls")


def _doubts_of_pair(chosen: Prompt, rejected: Prompt) -> Iterator[str]:
    if chosen == rejected:
        yield "`chosen` and `rejected` are the same, which teaches nothing."
    elif any(isinstance(reply, list) and reply and reply[0].get("role") != "assistant" for reply in (chosen, rejected)):
        yield "`chosen` and `rejected` differ before the assistant replies, so they do not answer one question."


def _split_shared_start(chosen: Prompt, rejected: Prompt) -> tuple[Prompt, dict[str, Prompt]]:
    """Find the prompt of a pair that has none: the messages that both conversations start with."""
    if type(chosen) is not type(rejected):
        raise TercetError("`chosen` and `rejected` should both be text, or both be messages.")
    if isinstance(chosen, str):
        return "", {"chosen": chosen, "rejected": rejected}  # what they share cancels out of the margin
    shared = _shared_length(chosen[:-1], rejected[:-1])
    return chosen[:shared], {"chosen": chosen[shared:], "rejected": rejected[shared:]}


def _plain(chat: Chat, prompt: str, reply: str, system: str | None) -> Experience:
    """Text that continues text, with no chat template, up to an end token."""
    if system and prompt:
        prompt = f"{system}\n\n{prompt}"
    said = _without_end(chat, reply)
    own_end = reply.removeprefix(said).rstrip()  # the end token that the row has, if it has one
    whole = chat.encode_raw(prompt + said + (own_end or chat.format.tokens.eos))
    return _experience(whole, _shared_length(chat.encode_raw(prompt), whole))


def _conversation(chat: Chat, prompt: Prompt, reply: Prompt, system: str | None) -> list[ChatMessage]:
    """A prompt and a reply as one conversation, in which only the assistant's turns in the reply are learned."""
    asked = as_messages(prompt) if prompt else []
    said = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
    given = as_messages([*asked, *said], system)
    messages = read_messages(given)
    check_arguments(messages)
    first = max(1, len(read_messages(given[: len(given) - len(said)])))  # a turn needs a message before it
    conversation = []
    for place, message in enumerate(messages):
        if message.role == "assistant":
            # Many files end a reply with the model's end token, which would now be there twice.
            content, tagged = _without_end(chat, message.content), _without_end(chat, message.tagged)
            message = replace(message, content=content, tagged=tagged)
        is_learned = message.is_learned and message.role == "assistant" and place >= first
        conversation.append(replace(message, is_learned=is_learned))
    if not any(message.is_learned for message in conversation):
        raise TercetError("it has no reply from the assistant to learn from.")
    return conversation


def _without_end(chat: Chat, text: str) -> str:
    """A text without the end token that it finishes with, if it does."""
    ends = list(chat.format.end_marks.finditer(text))
    return text[: ends[-1].start()] if ends and not text[ends[-1].end() :].strip() else text


class _Teacher:
    """Turns one row's conversations into experiences, by the steps that sampling them would take."""

    def __init__(self, chat: Chat, tools: Tools, conversations: list[list[ChatMessage]], warnings: list[str]) -> None:
        self._chat, self._tools, self._warnings = chat, tools, warnings
        self._format: ChatFormat = chat.format
        if any(message.reasoning and message.is_learned for messages in conversations for message in messages):
            self._format = chat.thinking_format or chat.format
        if self._format is not chat.format:
            warnings.append(
                "the replies have reasoning, and the chat template has thinking off. They are taught with it on, so "
                "sample with it on too, in `model.chat_template_kwargs`."
            )

    def turns(self, messages: list[ChatMessage]) -> list[Experience]:
        """An experience for each turn that is learned."""
        chat, tools = self._chat, self._tools
        messages = arranged(messages, self._format.template.abilities)
        experiences, past = [], None
        for place, message in enumerate(messages):
            if not message.is_learned:
                continue
            prompt = self._format.prompt(messages[:place], tools)
            images = self._format.images_of(messages[:place])
            prompt_tokens = next_prompt(chat, prompt, tools, past, images)
            reply = self._reply(prompt, message, is_last=place == len(messages) - 1)
            past = PastTurn(prompt, prompt_tokens, _encode_reply(chat, prompt, reply))
            placed = chat.vision.placed(prompt_tokens, images)
            experiences.append(_experience([*prompt_tokens, *past.tokens], len(prompt_tokens), placed))
        return experiences

    def _reply(self, prompt: str, message: ChatMessage, *, is_last: bool) -> str:
        format = self._format
        if message.reasoning and format.syntax.thinking.is_closed_by(prompt):
            self._warnings.append("the reasoning is left out, since the chat template has thinking off.")
            message = replace(message, reasoning="", tagged="")
        # The parser needs to know each tool that is called, and many rows list none.
        unlisted = [{"function": {"name": call.name}} for call in message.calls]
        tools = [*self._tools, *unlisted] if message.calls else []
        reply = write_reply(format, prompt, message, tools, is_last=is_last)
        self._warnings += self._doubts(message, format.read(reply, prompt, tools) if message.calls else None)
        if message.is_cut_short:
            return _without_end(self._chat, reply).removesuffix(format.endings.closer)
        return reply

    def _doubts(self, message: ChatMessage, read: ParsedReply | None) -> Iterator[str]:
        """What is odd about a turn. `read` is what the parser makes of it, if it has calls."""
        if message.is_cut_short:
            yield "a reply was cut short when it was logged. It is taught without an end."
        elif not (message.content.strip() or message.calls):
            yield "a reply has no answer, and so teaches the model to give none."
        is_hermes = self._format.syntax.calls is HERMES
        if self._tools and not (is_hermes or message.calls) and "<tool_call>" in message.content:
            yield "a call is written into the text, and not as this model writes calls. Put it in `tool_calls`."
        if read is None:
            return
        if list(map(_spelled, read.calls)) != list(map(_spelled, message.calls)):
            yield "a tool call cannot be read back from what the chat template writes for it."
        elif message.content.strip() and not read.answer.strip():
            yield "the text beside a tool call is left out: this model writes one or the other."


def _spelled(call: Call) -> tuple[str, dict[str, str]]:
    """A call apart from the types of its arguments, which only a schema could tell."""
    assert isinstance(call.arguments, dict)
    texts = {
        key: value if isinstance(value, str) else json.dumps(value, sort_keys=True)
        for key, value in call.arguments.items()
    }
    return call.name, texts


def _continuation(chat: Chat, prompt: Messages, reply: str, system: str | None, tools: Tools) -> Experience:
    """Text that goes on from the assistant's words at the end of a prompt."""
    format = chat.format
    messages = read_messages(as_messages(prompt, system))
    text = format.prompt(messages, tools, prefilled=True)
    ending = format.endings.closer + (format.endings.last or format.tokens.eos)
    said = format.escaper.message(ChatMessage("assistant", _without_end(chat, reply))).content
    before = chat.encode_rendered(text)
    images = chat.vision.placed(before, format.images_of(messages))
    return _experience(before + _encode_reply(chat, text, said + ending), len(before), images)


def _encode_reply(chat: Chat, prompt: str, reply: str) -> list[int]:
    """A reply's ids, as they are behind its prompt. No token spans the join, which it cannot when the model samples."""
    context = prompt[-_CONTEXT_CHARS:]
    before, whole = chat.encode_rendered(context), chat.encode_rendered(context + reply)
    return whole[len(before) :] if whole[: len(before)] == before else chat.encode_following(reply)


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the start that two sequences have in common."""
    for place, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return place
    return min(len(first), len(second))


def _experience(tokens: list[int], prompt_length: int, images: Sequence[PlacedImage] = ()) -> Experience:
    start = max(1, prompt_length)  # nothing predicts the first token
    if len(tokens) <= start:
        raise TercetError("its reply has no tokens.")
    return Experience(tokens, prompt_length=start, finish_reason="stop", images=images)
