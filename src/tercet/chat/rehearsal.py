"""Play a short conversation through a chat template, to find before a run what would go wrong in it."""

from collections.abc import Sequence
from dataclasses import replace

from tercet.chat import probes
from tercet.chat.formats import ChatFormat
from tercet.chat.messages import ChatMessage
from tercet.chat.renderer import Chat
from tercet.chat.replies import says, write_reply
from tercet.data.tasks import Tools
from tercet.errors import TercetError


def rehearse(chat: Chat, tools: Tools, *, has_turns: bool) -> None:
    """Raise if the model's format loses a question or an answer, a later turn if `has_turns`, or a call of `tools`."""
    format = chat.format
    if tools:
        format.check_tools()
        tools = [*tools, probes.TOOL]
    script = [probes.QUESTION]
    if tools and has_turns:
        script += [probes.CALLED, probes.RESULT, replace(probes.CALLED, calls=(probes.SECOND_CALL,))]
        script += [probes.SECOND_RESULT]
    script.append(probes.CALLED if tools and not has_turns else probes.ANSWER)
    if has_turns:
        script += [probes.FOLLOW_UP, probes.ANSWER]
    for place, message in enumerate(script):
        if message.role == "assistant":
            _try_turn(format, script[:place], message, tools)


def _try_turn(format: ChatFormat, history: Sequence[ChatMessage], message: ChatMessage, tools: Tools) -> None:
    prompt = format.prompt(history, tools)
    for earlier in history:
        if earlier.content not in prompt:
            raise TercetError(f"The chat template leaves out the text of a message whose role is '{earlier.role}'.")
    reply = write_reply(format, prompt, message, tools, is_last=False)
    if not says(format.read(reply, prompt, tools), message):
        what = "a tool call" if message.calls else "an answer"
        raise TercetError(f"The chat template writes {what} in a way that Tercet cannot read back: {reply!r:.200}")
