"""Lay messages out as one chat template takes them. What it cannot write is written into the messages' text."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tercet.chat.call_formats import as_hermes
from tercet.chat.messages import IMAGE, Call, ChatMessage
from tercet.chat.thinking import OPEN, TAGS, ThinkingFormat
from tercet.data.tasks import Messages, Tools

_TOOLS_PROMPT = (
    "You can call these functions, each described by a line of JSON:\n{}\nTo call one, write {} and end your turn."
)
HERMES_EXAMPLE = '<tool_call>{"name": NAME, "arguments": OBJECT}</tool_call>'


@dataclass(frozen=True)
class Abilities:
    """What a chat template can write, and in what form it wants it."""

    plain_content: bool = True  # false: only a list of parts
    system: bool = True
    later_system: bool = True  # a system message that is not the first message
    reasoning: bool = True  # from a field of its own
    tools: bool = True
    calls: bool = True
    object_arguments: bool = True  # false: only JSON text
    results: bool = True
    lone_results: bool = True  # that answer no call
    several_calls: bool = True  # in one message
    text_before_calls: bool = True
    # For what it cannot write:
    thinking: ThinkingFormat = TAGS
    thinking_prefill: str = ""  # the opening marker, if its prompts end with that
    call_example: str = HERMES_EXAMPLE


def arranged(messages: Sequence[ChatMessage], abilities: Abilities) -> list[ChatMessage]:
    """The turns as the model would take them: every call with an id, and only one a turn if it can make no more."""
    paired = _with_ordered_results(_paired(messages))
    return paired if abilities.several_calls else _one_call_a_turn(paired)


def laid_out(messages: Sequence[ChatMessage], tools: Tools, abilities: Abilities) -> Messages:
    """The `messages` to give the template. Give it the tools too only if `abilities.tools`."""
    turns = arranged(messages, abilities)
    if tools and not abilities.tools:
        turns = _with_listing(turns, tools, abilities)
    turns = _with_known_roles(turns, abilities)
    return [_as_entry(message, abilities) for message in turns]


def with_images_after_results(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Move the images of tools' results to a message from the user, for a template that writes results as text."""
    moved: list[ChatMessage] = []
    for are_results, stretch in itertools.groupby(messages, key=lambda message: message.role == "tool"):
        results = list(stretch)
        images = tuple(image for result in results for image in result.images)
        if are_results and images:
            moved += [replace(result, content=result.content.replace(IMAGE, ""), images=()) for result in results]
            moved.append(ChatMessage("user", IMAGE * len(images), images=images))
        else:
            moved += results
    return moved


def with_thinking(message: ChatMessage, abilities: Abilities) -> str:
    """An assistant's reasoning and content as one text."""
    is_as_given = abilities.thinking == TAGS and message.tagged
    if is_as_given:
        lacks_opening = not message.tagged.lstrip().startswith(OPEN)
        return abilities.thinking_prefill + message.tagged if lacks_opening else message.tagged
    if not message.reasoning:
        return message.content
    thinking = abilities.thinking.write(message.reasoning)
    return thinking + message.content if message.content else thinking.rstrip()


def _paired(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Give each call an id, and each result the id and the name of its call. Results without ids go in order."""
    paired = []
    unanswered: list[Call] = []
    for place, message in enumerate(messages):
        if message.calls:
            # Nine letters and digits, as Mistral's templates demand.
            calls = [replace(call, id=call.id or f"c{place:05}{index:03}") for index, call in enumerate(message.calls)]
            message, unanswered = replace(message, calls=tuple(calls)), calls
        elif message.role == "tool" and unanswered:
            by_id = [call for call in unanswered if call.id == message.call_id]
            by_name = [call for call in unanswered if call.name == message.name]
            answered = (by_id or by_name or unanswered)[0]
            unanswered = [call for call in unanswered if call is not answered]
            message = replace(message, call_id=answered.id, name=message.name or answered.name)
        paired.append(message)
    return paired


def _with_ordered_results(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Put results in the order of their calls, which is all that most templates tell them apart by."""
    ordered: list[ChatMessage] = []
    for are_results, stretch in itertools.groupby(messages, key=lambda message: message.role == "tool"):
        places = {call.id: place for place, call in enumerate(ordered[-1].calls)} if are_results and ordered else {}
        ordered += sorted(stretch, key=lambda result: places.get(result.call_id or "", len(places)))
    return ordered


def _one_call_a_turn(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Make each call of a message a turn of its own, followed by its result."""
    turns, place = [], 0
    while place < len(messages):
        message = messages[place]
        place += 1
        if len(message.calls) < 2:
            turns.append(message)
            continue
        results = []
        while place < len(messages) and messages[place].role == "tool":
            results.append(messages[place])
            place += 1
        for call in message.calls:
            turns.append(replace(message, calls=(call,)))
            message = replace(message, content="", reasoning="", tagged="")  # they go with the first call
            if result := next((result for result in results if result.call_id == call.id), None):
                results.remove(result)
                turns.append(result)
        turns += results
    return turns


def _with_listing(messages: list[ChatMessage], tools: Tools, abilities: Abilities) -> list[ChatMessage]:
    """Describe the tools in the system prompt, unless its author has."""
    first, *rest = messages
    names = [tool["function"]["name"] for tool in tools]
    if first.role == "system" and all(text in first.content for text in ("<tool_call>", *names)):
        return messages
    lines = [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
    listing = _TOOLS_PROMPT.format("\n".join(lines), abilities.call_example)
    if abilities.system and first.role != "system":
        return [ChatMessage("system", listing), *messages]
    return [replace(first, content=f"{first.content}\n\n{listing}"), *rest]


def _with_known_roles(messages: list[ChatMessage], abilities: Abilities) -> list[ChatMessage]:
    """Give to the user each message whose role the template lacks, in one turn with the user's messages beside it."""
    turns: list[ChatMessage] = []
    was_changed = follows_calls = False
    for message in messages:
        separator, is_changed = "\n\n", True
        if message.role != "tool":
            follows_calls = bool(message.calls)
        if message.role == "tool" and not (abilities.results and (follows_calls or abilities.lone_results)):
            result = message.content.removeprefix("<tool_response>").removesuffix("</tool_response>")
            message = ChatMessage("user", f"<tool_response>{result}</tool_response>", images=message.images)
            separator = "\n"
        elif message.role == "system" and not (abilities.later_system if turns else abilities.system):
            follows_system = bool(turns) and turns[-1].role == "system"
            message = message if follows_system else replace(message, role="user")
        else:
            is_changed = False
        # Many templates want the roles to alternate.
        if (is_changed or was_changed) and turns and turns[-1].role == message.role:
            last = turns[-1]
            content = last.content + separator + message.content
            turns[-1] = replace(last, content=content, images=last.images + message.images)
        else:
            turns.append(message)
        was_changed = is_changed
    return turns


def _as_entry(message: ChatMessage, abilities: Abilities) -> dict[str, Any]:
    entry: dict[str, Any] = {"role": message.role, "content": message.content, **message.extras}
    if message.name:
        entry["name"] = message.name
    if message.call_id:
        entry["tool_call_id"] = message.call_id
    if not abilities.reasoning:
        entry["content"] = with_thinking(message, abilities)
    elif message.reasoning:
        entry["reasoning_content"] = message.reasoning  # transformers copies it to the field that the template reads

    if message.calls and abilities.calls:
        entry["tool_calls"] = [_as_call_entry(call, abilities) for call in message.calls]
        if not abilities.text_before_calls:
            entry["content"] = ""
    elif message.calls:
        text = entry["content"]
        separator = "\n" if text and not text.endswith("\n") else ""
        entry["content"] = text + separator + "\n".join(map(as_hermes, message.calls))
    if message.images:
        entry["content"] = _with_image_parts(entry["content"])
    elif not abilities.plain_content:
        entry["content"] = [{"type": "text", "text": entry["content"]}]
    return entry


def _with_image_parts(content: str) -> list[dict[str, str]]:
    parts = []
    for place, text in enumerate(content.split(IMAGE)):
        if place:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return parts


def _as_call_entry(call: Call, abilities: Abilities) -> dict[str, Any]:
    arguments = call.arguments
    if not abilities.object_arguments and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
