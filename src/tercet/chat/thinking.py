"""The ways in which models mark their thinking, and the one way in which Tercet shows it."""

import re
from dataclasses import dataclass

OPEN, CLOSE = "<think>", "</think>"
# A text that speaks of the tag has it between quotes, or between spaces in a sentence.
QUOTED_CLOSE = re.compile(r"""(?<=["'`])</think>(?=["'`])|(?<=\w )</think>(?= [a-z])""")
_REAL_CLOSE = re.compile(rf"(?!{QUOTED_CLOSE.pattern})</think>")
INDENT = re.compile(r"  |\t")  # which belongs to a text that starts with it, unlike one space


@dataclass(frozen=True)
class ThinkingFormat:
    """How one family of models sets its thinking apart from its answer."""

    open: str
    close: str
    written: str  # a thought with all that goes before the answer; {} stands for the thought
    framing: str = ""  # a pattern for what else the family writes around the parts of a reply

    def write(self, reasoning: str) -> str:
        return self.written.replace("{}", reasoning)

    def prefill(self, prompt: str) -> str:
        """The markers that a prompt ends with, by which its template has opened the thinking or switched it off."""
        markers = rf"(?:{re.escape(self.open)}\s*)?(?:{re.escape(self.close)}\s*)?\Z"
        found = re.search(markers, prompt[-_LONGEST_PREFILL:])
        return found.group() if found else ""

    def is_opened_by(self, prompt: str) -> bool:
        """Whether a reply to the prompt starts in the middle of its thinking."""
        return self.prefill(prompt).rstrip() == self.open

    def is_closed_by(self, prompt: str) -> bool:
        """Whether the prompt has ended the thinking before the reply could have any."""
        return self.close in self.prefill(prompt)


_LONGEST_PREFILL = 200  # characters

TAGS = ThinkingFormat(OPEN, CLOSE, "<think>\n{}\n</think>\n\n")

# Each by a marker that only its family's chat templates have.
FAMILIES = {
    "<|channel>": ThinkingFormat(  # Gemma 4
        "<|channel>thought",
        "<channel|>",
        "<|channel>thought\n{}\n<channel|>",
        framing=r"<\|tool_response>",
    ),
    "[THINK]": ThinkingFormat("[THINK]", "[/THINK]", "[THINK]{}[/THINK]"),  # Mistral
    "<|channel|>analysis": ThinkingFormat(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        framing=r"<\|start\|>assistant|<\|channel\|>(?:final|commentary)(?: \w{1,16})?<\|message\|>|<\|end\|>",
    ),
    "to=self": ThinkingFormat(  # Muse
        " to=self<|message|>",
        "<|eom|>",
        " to=self<|message|>{}<|eom|><|start|>assistant",
        framing=r"<\|start\|>assistant| to=[\w.:/-]{1,128}<\|message\|>|<\|eom\|>",
    ),
    "<|content_thinking|>": ThinkingFormat(  # Inkling
        "<|content_thinking|>",
        "<|end_message|>",
        "<|content_thinking|>{}<|end_message|><|message_model|>",
        framing=r"<\|message_model\|>|<\|content_text\|>|<\|end_message\|>",
    ),
}


def split_thinking(text: str) -> tuple[str, str]:
    """The reasoning that a text starts with, and the answer after it.

    The opening tag may be missing, since some prompts end with it. Without the closing tag there is no answer.
    """
    closing = _REAL_CLOSE.search(text)
    is_opened = text.lstrip().startswith(OPEN)
    if is_opened and not closing:
        closing = re.search(CLOSE, text)
    head, answer = (text[: closing.start()], text[closing.end() :]) if closing else (text, "")
    if is_opened or (closing and OPEN not in head):
        answer = answer.lstrip("\n")
        return head.strip().removeprefix(OPEN).strip(), answer if INDENT.match(answer) else answer.lstrip()
    return "", text
