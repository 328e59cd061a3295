"""Given replies as experiences, with a loss on what the assistant says."""

from collections.abc import Sequence

from tercet.chat.renderer import Chat
from tercet.data.tasks import Demonstration, Messages, Prompt, as_messages
from tercet.errors import TercetError
from tercet.records.experience import TRAIN_TABLE, Experience, Group, join_turns


class RowTooLongError(TercetError):
    """A row has more tokens than the model's context."""


def to_group(chat: Chat, context: int | None, row: Demonstration, system: str | None) -> Group:
    """The group, as yet without an id, that a row is trained on as. `context` is the model's, if it has a limit."""
    experiences = encode(chat, row, system)
    length = max(len(experience.tokens) for experience in experiences)
    if context and length > context:
        raise RowTooLongError(f"it has {length:,} tokens; the model's context is {context:,}")
    return Group(experiences, table=TRAIN_TABLE)


def encode(chat: Chat, row: Demonstration, system: str | None) -> list[Experience]:
    """Tokenize a row's replies, each as an episode under its role. An empty prompt is part of the replies."""
    prompt, replies, tools = row
    if not prompt and len(replies) == 2:
        prompt, replies = _split_shared_start(*replies.values())
    experiences = []
    for episode, (role, reply) in enumerate(replies.items()):
        needs_template = bool(prompt) and chat.wraps_text
        if isinstance(prompt, str) and isinstance(reply, str) and not needs_template:
            turns = [_plain(chat, prompt, reply, system)]
        else:
            turns = _turns(chat, prompt, reply, system, tools)
        if not turns:
            raise TercetError("it has no reply from the assistant to learn from.")
        for experience in join_turns(turns):
            experience.role, experience.episode = role, episode
            experiences.append(experience)
    return experiences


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
    end = chat.tokenizer.eos_token or ""
    whole = chat.encode_raw(prompt + reply.removesuffix(end) + end)
    return _experience(whole, _shared_length(chat.encode_raw(prompt), whole))


def _turns(chat: Chat, prompt: Prompt, reply: Prompt, system: str | None, tools: object) -> list[Experience]:
    """An experience for each of the assistant's turns in the reply. Those in the prompt are not learned."""
    asked = as_messages(prompt) if prompt else []
    said = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
    messages = as_messages([*asked, *said], system)
    first = max(1, len(messages) - len(said))  # a turn needs a message before it
    turns = []
    for place in range(first, len(messages)):
        if messages[place]["role"] == "assistant":
            turns.append(_turn(chat, messages[: place + 1], tools))
    return turns


def _turn(chat: Chat, messages: Messages, tools: object) -> Experience:
    """The last message, as the reply to those before it."""
    options = {"tools": tools or None, "continue_final_message": False}
    asked = chat.render(messages[:-1], add_generation_prompt=True, **options)
    answered = chat.render(messages, add_generation_prompt=False, **options).rstrip()  # nothing follows the end token
    shared = asked[: _shared_length(asked, answered)]
    before, whole = chat.encode_rendered(shared), chat.encode_rendered(answered)
    if whole[: len(before)] != before:  # a token spans the join, which it cannot when the model samples
        whole = before + chat.encode_rendered(answered[len(shared) :])
    return _experience(whole, len(before))


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the start that two sequences have in common."""
    for place, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return place
    return min(len(first), len(second))


def _experience(tokens: list[int], prompt_length: int) -> Experience:
    start = max(1, prompt_length)  # nothing predicts the first token
    if len(tokens) <= start:
        raise TercetError("its reply has no tokens.")
    return Experience(tokens, prompt_length=start, finish_reason="stop")
