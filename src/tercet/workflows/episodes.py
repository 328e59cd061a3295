"""What a workflow is given, and what it returns."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

import xxhash

from tercet.data.tasks import Messages, Prompt, Row, as_messages
from tercet.errors import TercetError
from tercet.v1.episodes_pb2 import Completion

# As many as the explorer looks up.
_REMEMBERED_TURNS = 16

Json = dict[str, Any]


class PromptTooLongError(TercetError):
    """The conversation leaves no room for a reply. If a workflow lets this through, its task is dropped."""


@dataclass(frozen=True)
class Task:
    id: int | str
    prompt: Prompt  # as the row has it, after `tasks.template`
    messages: Messages  # the same as a conversation, with the system prompt
    row: Row
    answer: Any
    seed: int  # the same if the task is sampled again after a crash
    held_out: bool


class ReplySource(Protocol):
    """The explorer, for one assignment. Its methods may be called from any thread."""

    samples: int

    def generate(self, prompt: Prompt, seed: int) -> Future[tuple[Completion, list[str]]]:
        """All the samples of one prompt, and their texts."""

    def converse(
        self, body_json: str, earlier: Sequence[Completion], seed: int
    ) -> Future[tuple[Completion, list[str]]]:
        """One OpenAI request. The texts are its response, or its chunks."""

    def url_of(self, episode: "Episode") -> str: ...


class Episode:
    """One try at a task. Everything that the model says in it is trained on, with its one reward."""

    def __init__(self, policy: ReplySource, seed: int) -> None:
        self.reward: float | None = None  # added to what the config's rewards give
        self.info: Json = {}  # stored, and shown by `tercet dump`
        self.messages: Messages = []  # the latest conversation, with the model's reply
        self._policy, self._seed, self._asked = policy, seed, 0
        self._turns: list[tuple[Completion, int]] = []

    @property
    def text(self) -> str:
        """The model's latest reply."""
        said = [message for message in self.messages if message.get("role") == "assistant"]
        return str(said[-1].get("content") or "") if said else ""

    @property
    def base_url(self) -> str:
        """An OpenAI endpoint whose completions belong to this episode. It lasts as long as the workflow."""
        return self._policy.url_of(self)

    async def chat(self, messages: Prompt, **options: Any) -> Json:
        """The assistant's next message, in OpenAI's form. `options` are OpenAI's too, such as `tools` and `stop`."""
        body = options | {"messages": as_messages(messages), "stream": False}
        (response,) = self._take(body, *await asyncio.wrap_future(self._ask(body)))
        message: Json = json.loads(response)["choices"][0]["message"]
        return message

    def _ask(self, body: Json) -> Future[tuple[Completion, list[str]]]:
        self._asked += 1
        earlier = [completion for completion, position in self._turns if not position][-_REMEMBERED_TURNS:]
        return self._policy.converse(json.dumps(body, default=_as_json), earlier, _derived(self._seed, self._asked))

    def _take(self, body: Json, completion: Completion, texts: list[str]) -> list[str]:
        """`texts` ends with the whole response, after any chunks."""
        self._turns += [(completion, position) for position in range(len(completion.choices))]
        choice = json.loads(texts[-1])["choices"][0]
        reply = choice.get("message") or {"role": "assistant", "content": choice["text"]}
        self.messages = [*json.loads(json.dumps(body.get("messages", []), default=_as_json)), reply]
        return texts


class Model:
    """The policy, at the version that this task is to be sampled with."""

    def __init__(self, policy: ReplySource, seed: int) -> None:
        self.samples = policy.samples  # how many episodes a group should have
        self._policy, self._seed, self._begun = policy, seed, 0

    def episode(self) -> Episode:
        """A new one, with random numbers of its own."""
        self._begun += 1
        return Episode(self._policy, _derived(self._seed, self._begun))

    async def play(self, one: Callable[[Episode], Awaitable[object]]) -> list[Episode]:
        """Run `one` on `samples` new episodes at the same time, and return them."""
        episodes = [self.episode() for _ in range(self.samples)]
        tries = [asyncio.ensure_future(one(episode)) for episode in episodes]
        try:
            await asyncio.gather(*tries)
        finally:
            for each in tries:
                each.cancel()
        return episodes

    async def sample(self, prompt: Prompt) -> list[Episode]:
        """`samples` new episodes of one reply each. Faster than `play`, since the prompt is computed once."""
        seed = _derived(self._seed, -self._begun) if self._begun else self._seed
        episodes = [self.episode() for _ in range(self.samples)]
        completion, texts = await asyncio.wrap_future(self._policy.generate(prompt, seed))
        for position, (episode, text) in enumerate(zip(episodes, texts, strict=True)):
            episode._turns.append((completion, position))
            episode.messages = [*as_messages(prompt), {"role": "assistant", "content": text}]
        return episodes


def _derived(seed: int, number: int) -> int:
    return xxhash.xxh3_64_intdigest(f"{seed}/{number}".encode())


def _as_json(value: Any) -> Any:
    return value.model_dump(exclude_none=True) if hasattr(value, "model_dump") else str(value)
