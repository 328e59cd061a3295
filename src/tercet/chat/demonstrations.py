"""Given replies as experiences, with a loss on what the assistant says."""

from collections.abc import Sequence

from tercet.chat.renderer import Chat
from tercet.data.tasks import Messages, Prompt, as_messages
from tercet.errors import TercetError
from tercet.records.experience import Experience, join_turns


def encode(
    chat: Chat, prompt: Prompt, replies: dict[str, Prompt], system: str | None, tools: object = None
) -> list[Experience]:
    """Each of `replies` is an episode, under its role."""
    if not prompt and len(replies) == 2:
        prompt, replies = _split_shared_start(*replies.values())
    experiences = []
    for episode, (role, reply) in enumerate(replies.items()):
        if isinstance(prompt, str) and isinstance(reply, str) and not (prompt and chat.wraps_text):
            turns = [_plain(chat, f"{system}\n\n{prompt}" if system and prompt else prompt, reply)]
        else:
            said = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
            messages = as_messages([*(as_messages(prompt) if prompt else ()), *said], system)
            places = range(max(1, len(messages) - len(said)), len(messages))
            turns = [_turn(chat, messages[: n + 1], tools) for n in places if messages[n]["role"] == "assistant"]
        if not turns:
            raise TercetError("it has no reply from the assistant to learn from.")
        for experience in join_turns(turns):
            experience.role, experience.episode = role, episode
            experiences.append(experience)
    return experiences


def _split_shared_start(chosen: Prompt, rejected: Prompt) -> tuple[Prompt, dict[str, Prompt]]:
    if type(chosen) is not type(rejected):
        raise TercetError("`chosen` and `rejected` should both be text, or both be messages.")
    if isinstance(chosen, str):
        return "", {"chosen": chosen, "rejected": rejected}  # what they share cancels out of the margin
    shared = _shared_length(chosen[:-1], rejected[:-1])
    return chosen[:shared], {"chosen": chosen[shared:], "rejected": rejected[shared:]}


def _plain(chat: Chat, prompt: str, reply: str) -> Experience:
    end = chat.tokenizer.eos_token or ""
    whole = chat.encode_raw(prompt + reply.removesuffix(end) + end)
    return _experience(whole, _shared_length(chat.encode_raw(prompt), whole))


def _turn(chat: Chat, messages: Messages, tools: object) -> Experience:
    options = {"tools": tools or None, "continue_final_message": False}
    asked = chat.render(messages[:-1], add_generation_prompt=True, **options)
    answered = chat.render(messages, add_generation_prompt=False, **options).rstrip()  # nothing follows the end token
    shared = asked[: _shared_length(asked, answered)]
    before, whole = chat.encode_rendered(shared), chat.encode_rendered(answered)
    if whole[: len(before)] != before:  # a token spans the join, which it cannot when the model samples
        whole = before + chat.encode_rendered(answered[len(shared) :])
    return _experience(whole, len(before))


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    differing = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def _experience(tokens: list[int], prompt_length: int) -> Experience:
    if len(tokens) <= (start := max(1, prompt_length)):
        raise TercetError("its reply has no tokens.")
    return Experience(tokens, prompt_length=start, finish_reason="stop")
