"""Remove a prompt from replies that repeat it, as those of many preference data sets do."""

from tercet.data.messages import Message, Messages, Prompt, as_messages, text_of

Replies = dict[str, Prompt]  # by role

# A reply to a shorter prompt may well begin with it: "Hello", and "Hello there".
_MIN_REPEATED_WORDS = 3


def hold_their_prompt(replies: Replies) -> bool:
    """Whether the replies are whole conversations, and not just what the assistant says."""
    return all(isinstance(reply, list) and reply[0]["role"] != "assistant" for reply in replies.values())


def quote(prompt: Prompt, replies: Replies) -> bool:
    """Whether the replies are texts that each have the question in them, as "Human: ... Assistant: ..." has."""
    question = text_of(as_messages(prompt)[-1].get("content")).strip()
    is_in_all = all(isinstance(reply, str) and question in reply for reply in replies.values())
    return is_in_all and len(question.split()) >= _MIN_REPEATED_WORDS


def without_repeat(prompt: Prompt, replies: Replies) -> tuple[Prompt, Replies]:
    """A prompt and its replies, with the question in the prompt alone."""
    texts = {role: reply for role, reply in replies.items() if isinstance(reply, str)}
    conversations = {role: reply for role, reply in replies.items() if isinstance(reply, list)}
    if not prompt or (texts and conversations):
        return prompt, replies
    if texts:
        return prompt, _texts_after(prompt, texts)

    if not hold_their_prompt(replies):
        return prompt, replies

    asked, shared = as_messages(prompt), _shared_start(list(conversations.values()))
    if overlap := _overlap(asked, shared):
        further = shared[overlap:] if len(conversations) > 1 else []  # one reply's own turns are all to be learned
        taken = overlap + len(further)
        prompt = [*asked, *further] if further else prompt
    elif questions := [place for place, message in enumerate(shared) if _repeats(asked[-1], message)]:
        # The replies have more than the prompt does, such as a system message or earlier turns.
        taken = len(shared) if len(conversations) > 1 else questions[-1] + 1
        has_own_system = asked[0]["role"] == "system" and shared[0]["role"] != "system"
        prompt = [asked[0], *shared[:taken]] if has_own_system else shared[:taken]
    else:
        return prompt, replies
    return prompt, {role: conversation[taken:] for role, conversation in conversations.items()}


def _texts_after(prompt: Prompt, texts: dict[str, str]) -> Replies:
    """A pair of texts without the prompt, if both begin with it and go on."""
    if isinstance(prompt, str) and len(texts) > 1 and len(prompt.split()) >= _MIN_REPEATED_WORDS:
        rests = {role: text.removeprefix(prompt) for role, text in texts.items()}
        if all(rest.strip() and rest != texts[role] for role, rest in rests.items()):
            return {**rests}
    return {**texts}


def _shared_start(conversations: list[Messages]) -> Messages:
    """The messages that all conversations start with. The last of each is a reply, even if they are the same."""
    shared = []
    for messages in zip(*(conversation[:-1] for conversation in conversations), strict=False):
        if any(message != messages[0] for message in messages):
            break
        shared.append(messages[0])
    return shared


def _overlap(asked: Messages, shared: Messages) -> int:
    """How many of the prompt's last messages the replies start with."""
    for count in range(min(len(asked), len(shared)), 0, -1):
        if all(map(_repeats, shared[:count], asked[-count:])):
            return count
    return 0


def _repeats(message: Message, other: Message) -> bool:
    """Whether all that a message says is in another from the same role, apart from white space."""
    words, other_words = (" ".join(text_of(said.get("content")).split()) for said in (message, other))
    return message["role"] == other["role"] and words in other_words
