"""Find the tokens that end a model's turn. Many are not its tokenizer's `eos_token`."""

from dataclasses import dataclass

from tercet.chat import probes
from tercet.chat.special_tokens import SpecialTokens
from tercet.chat.template import Template


@dataclass(frozen=True)
class Endings:
    """The spelling of the token that ends each kind of turn. It is empty where the template has none."""

    last: str = ""  # of an answer that ends the conversation
    middle: str = ""  # of an answer that the user replies to
    call: str = ""
    closer: str = ""  # what is written between an answer and its end token

    @property
    def marks(self) -> set[str]:
        return {self.last, self.middle, self.call} - {""}


def find_endings(template: Template, tokens: SpecialTokens) -> Endings:
    """Read the endings from what a template writes after an answer and after a call."""
    question, answer = probes.QUESTION, probes.ANSWER
    at_end = _after(answer.content, template.tried(question, answer, is_prompt=False))
    in_middle = _after(answer.content, template.tried(question, answer, probes.FOLLOW_UP))
    value, tools = probes.value_of(probes.CALL), [probes.TOOL]
    call_at_end = _after(value, template.tried(question, probes.CALLED, tools=tools, is_prompt=False))
    call_in_middle = _after(value, template.tried(question, probes.CALLED, probes.RESULT, tools=tools))

    if not at_end.strip():  # GLM's turns end where the next role's starts
        mark = tokens.added_at_start(in_middle)
        return Endings(mark, mark, tokens.added_at_start(call_in_middle.removeprefix(call_at_end)) or mark)
    if at_end == _after(question.content, template.tried(question)):  # it starts another turn, even unasked
        mark = tokens.added_at_start(at_end)
        return Endings(mark, mark, mark, "" if mark else at_end)

    last = _end_mark(tokens, at_end, in_middle)
    closer = at_end.partition(last)[0] if last else at_end.rstrip()
    # OLMo 3 ends only its last turn with eos. gpt-oss has another token for the others too, but it also ends thinking.
    middle = tokens.added_at_start(in_middle)
    if not last or closer or middle in template.abilities.thinking.close:
        middle = last
    call = _end_mark(tokens, call_at_end, call_in_middle)
    is_its_own = call not in ("", last) and not call.startswith("</")  # which would be the call's closing tag
    return Endings(last, middle, call if is_its_own else middle, closer)


def _end_mark(tokens: SpecialTokens, at_end: str, in_middle: str) -> str:
    """The token that ends a turn, from what follows the turn at the end of a conversation and in the middle of one."""
    # Phi writes eos at the very end, after the token that ends every turn.
    before_eos = at_end.rstrip().removesuffix(tokens.eos)
    if not in_middle.startswith(at_end.rstrip()) and in_middle.startswith(before_eos):
        return tokens.added_at_end(before_eos) or tokens.added_at_end(at_end)
    return tokens.added_at_end(at_end)


def _after(said: str, text: str) -> str:
    return text.partition(said)[2]
