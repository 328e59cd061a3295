"""A model's chat template, applied to messages of any kind. What it can write is found by trying it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tercet.chat import probes
from tercet.chat.layout import Abilities, laid_out
from tercet.chat.messages import ChatMessage
from tercet.chat.thinking import CLOSE, FAMILIES, OPEN, TAGS, ThinkingFormat
from tercet.data.tasks import Tools
from tercet.errors import TercetError, first_line

_USUAL_ROLES = ("system", "user", "assistant", "tool")


class Template:
    """A tokenizer's chat template with some keyword arguments. Creating one renders about twenty short probes."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._tokenizer, self.options = tokenizer, options
        declared = tokenizer.chat_template
        self.source: str = "\n".join(declared.values()) if isinstance(declared, dict) else declared
        self.abilities = Abilities()
        self._find_message_abilities()
        self._find_thinking()
        self._find_tool_abilities()

    def prompt(self, messages: Sequence[ChatMessage], tools: Tools) -> str:
        """A conversation's text, up to where the reply starts."""
        return self._apply(messages, tools, add_generation_prompt=True)

    def prefilled(self, messages: Sequence[ChatMessage], tools: Tools) -> str:
        """A conversation's text with its last message, the assistant's, left open for the model to continue."""
        last = messages[-1]
        if last.tagged and not last.content:  # it ends in its thinking, or just after
            prompt = self.prompt(messages[:-1], tools)
            return prompt.removesuffix(self.abilities.thinking.prefill(prompt)) + self._in_own_markers(last.tagged)
        return self._apply(messages, tools, continue_final_message=True)

    def transcript(self, messages: Sequence[ChatMessage], tools: Tools) -> str:
        """A conversation's text, with nothing after its last message."""
        return self._apply(messages, tools)

    def tried(self, *messages: ChatMessage, tools: Tools | None = None, is_prompt: bool = True) -> str:
        """The text of a probe, which is empty if the template refuses it."""
        try:
            return self._apply(messages, tools or [], add_generation_prompt=is_prompt)
        except TercetError:
            return ""

    def turn(self, message: ChatMessage) -> str:
        """An assistant's message as the template writes it, from the start of its turn to the end of the text."""
        tools = [probes.TOOL] if message.calls else []
        prompt = self.prompt([probes.QUESTION], tools)
        whole = self.transcript([probes.QUESTION, message], tools)
        # From the question on, since what a template puts before it may depend on the last message.
        prompt, whole = (text.partition(probes.QUESTION.content)[2] for text in (prompt, whole))
        lead = prompt.removesuffix(self.abilities.thinking.prefill(prompt))
        if not whole.startswith(lead.rstrip()):
            raise TercetError("The chat template starts a reply in one way in a prompt, and in another afterwards.")
        return whole.removeprefix(lead if whole.startswith(lead) else lead.rstrip())

    def _in_own_markers(self, text: str) -> str:
        thinking = self.abilities.thinking
        return text.replace(OPEN, thinking.open, 1).replace(CLOSE, thinking.close, 1)

    def _apply(self, messages: Sequence[ChatMessage], tools: Tools, **turn: bool) -> str:
        if not messages:
            raise TercetError("There are no messages.")
        for role in {message.role for message in messages}.difference(_USUAL_ROLES):
            self._check_role(role)
        try:
            return self._render(messages, tools, turn)
        except TercetError:
            if not tools:
                raise
        # Some templates cannot do without the parts of a schema that OpenAI's API leaves optional.
        return self._render(messages, [_described_in_full(tool) for tool in tools], turn)

    def _render(self, messages: Sequence[ChatMessage], tools: Tools, turn: Mapping[str, bool]) -> str:
        options = {**self.options, "add_generation_prompt": False, "continue_final_message": False, **turn}
        if tools and self.abilities.tools:
            options["tools"] = tools
        entries = laid_out(messages, tools, self.abilities)
        try:
            return str(self._tokenizer.apply_chat_template(entries, **options | {"tokenize": False}))
        except Exception as error:  # a template is a program, and can fail as any can
            raise TercetError(f"The chat template refused the prompt: {first_line(error)}") from None

    def _check_role(self, role: str) -> None:
        """Raise if the template would leave out a message with this role."""
        probe = replace(probes.RESULT, role=role)
        for messages in ([probe], [probes.QUESTION, probes.ANSWER, probe]):
            try:
                if probe.content in self._render(messages, [], {"add_generation_prompt": True}):
                    return
            except TercetError:
                continue
        raise TercetError(f"The chat template has no role '{role:.80}'. The usual ones are {', '.join(_USUAL_ROLES)}.")

    def _learn(self, **found: Any) -> None:
        self.abilities = replace(self.abilities, **found)

    def _shows(self, *messages: ChatMessage, tools: Tools | None = None) -> bool:
        """Whether the template writes the text and the calls' arguments of all these messages."""
        text = self.tried(*messages, tools=tools)
        arguments = [probes.value_of(call) for message in messages for call in message.calls]
        return all(part in text for part in [*(message.content for message in messages), *arguments])

    def _find_message_abilities(self) -> None:
        conversation = (probes.QUESTION, probes.ANSWER, probes.FOLLOW_UP)
        if not self._shows(*conversation):
            self._learn(plain_content=False)
            if not self._shows(*conversation):  # parts are no better
                self._learn(plain_content=True)
        self._learn(system=self._shows(probes.RULE, probes.QUESTION))
        with_two_rules = (probes.RULE, probes.QUESTION, probes.ANSWER, probes.LATER_RULE, probes.FOLLOW_UP)
        self._learn(later_system=self.abilities.system and self._shows(*with_two_rules))

    def _find_thinking(self) -> None:
        thought = self.tried(probes.QUESTION, probes.THOUGHT, is_prompt=False)
        has_field = probes.THOUGHT.reasoning in thought
        known = [format for marker, format in FAMILIES.items() if marker in self.source]
        thinking = TAGS
        if known:
            thinking = known[0]
        elif has_field and CLOSE not in thought:
            thinking = self._markers_around_thought(thought) or TAGS
        prompt = self.tried(probes.QUESTION)
        # Some write the field only beside calls. DeepSeek V3.1 has none, but writes markers of its own into each turn.
        writes_markers = thinking.close in thought.partition(probes.QUESTION.content)[2]
        self._learn(
            reasoning=has_field or writes_markers or "reasoning_content" in self.source,
            thinking=thinking,
            thinking_prefill=thinking.prefill(prompt) if thinking.is_opened_by(prompt) else "",
        )

    def _markers_around_thought(self, thought: str) -> ThinkingFormat | None:
        """The format of a family that is not known, from what its template adds to a turn for a thought."""
        plain = self.tried(probes.QUESTION, probes.ANSWER, is_prompt=False)
        start = plain.partition(probes.ANSWER.content)[0]
        written = thought.partition(probes.ANSWER.content)[0].removeprefix(start)
        markers = re.fullmatch(rf"\s*(\S+)\s*{probes.THOUGHT.reasoning}\s*(\S+)\s*", written)
        if not markers:
            return None
        return ThinkingFormat(markers[1], markers[2], written.replace(probes.THOUGHT.reasoning, "{}"))

    def _find_tool_abilities(self) -> None:
        tools = [probes.TOOL]
        self._learn(results=False)  # for now, so that a template which refuses them still shows its calls
        calls = self._shows(probes.QUESTION, probes.CALLED, probes.RESULT, tools=tools)
        self._learn(results=True)
        calls = calls or self._shows(probes.QUESTION, probes.CALLED, probes.RESULT, tools=tools)
        if not calls:
            self._learn(object_arguments=False)
            calls = self._goes_on_after_a_call()
        self._learn(calls=calls)
        self._learn(results=self._shows(probes.QUESTION, probes.CALLED, probes.RESULT, tools=tools))
        self._learn(lone_results=self._shows(probes.QUESTION, probes.ANSWER, probes.RESULT))

        listing = self.tried(probes.QUESTION, tools=tools)
        # Without calls of its own, a template's listing is of use only if it asks for the format that stands in.
        self._learn(tools=probes.CALL.name in listing and (calls or "<tool_call>" in listing))
        if calls:
            both = (probes.QUESTION, probes.CALLED_TWICE, probes.RESULT, probes.SECOND_RESULT)
            self._learn(several_calls=self._shows(*both, tools=tools))
            explained = replace(probes.THOUGHT, calls=probes.CALLED.calls)
            text = self.tried(probes.QUESTION, explained, probes.RESULT, tools=tools)
            before_call, call, _ = text.partition(probes.value_of(probes.CALL))
            self._learn(text_before_calls=bool(call) and explained.content in before_call)

    def _goes_on_after_a_call(self) -> bool:
        """Whether a second round of calls is written after the first. Early DeepSeek templates garble it."""
        first_round = (probes.QUESTION, probes.CALLED, probes.RESULT)
        second_round = (replace(probes.CALLED, calls=(probes.SECOND_CALL,)), probes.SECOND_RESULT)
        if not self._shows(*first_round, *second_round):
            return False
        return self.tried(*first_round, *second_round).startswith(self.tried(*first_round))


def _described_in_full(tool: dict[str, Any]) -> dict[str, Any]:
    function = {"description": "", "parameters": {}} | tool["function"]
    if isinstance(function["parameters"], dict):
        function["parameters"] = {"type": "object", "properties": {}} | function["parameters"]
    return tool | {"function": function}
