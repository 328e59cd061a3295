"""What a workflow asks of the explorer: replies to a prompt, or the next turn of a conversation."""

import json
from collections.abc import Sequence
from dataclasses import replace

from tercet.chat.renderer import Chat
from tercet.config import Config
from tercet.config.base import MAX_SAMPLES, MAX_TEMPERATURE, MIN_TEMPERATURE
from tercet.data.shards import MAX_ROW_CHARS
from tercet.v1 import explorer_pb2
from tercet.v1.common_pb2 import Sampling
from tercet.v1.episodes_pb2 import Completion
from tercet_explorer.apis import openai
from tercet_explorer.engine.base import LengthLimitError, Request, check_prompt_length
from tercet_explorer.engine.pool import Engines
from tercet_explorer.serve.completions import Completer, model_name
from tercet_explorer.serve.queries import Answer, Query


class Generation:
    """Answers the calls `Converse` and `Generate`. Use it only once the engines have weights."""

    def __init__(self, config: Config, engines: Engines) -> None:
        self._engines, self._model = engines, model_name(config)
        self._completer = Completer(config, engines)

    async def converse(self, request: explorer_pb2.ConverseRequest) -> explorer_pb2.ConverseResponse:
        """Answer a request in OpenAI's JSON, with the assignment's sampling settings in place of its own."""
        _check_sampling(request.sampling)
        exchange = openai.Exchange(openai.parse_either(request.body_json), self._model)
        query = _with_sampling(exchange.query, request.sampling)
        records = _EpisodeRecords(request.earlier)
        max_prompt_tokens = 0 if request.earlier else request.max_prompt_tokens  # it limits only the first prompt
        response = explorer_pb2.ConverseResponse()
        async for result in self._completer.complete(query, records, _version(request), max_prompt_tokens):
            if query.stream:
                response.chunks_json.extend(json.dumps(chunk) for chunk in exchange.chunks(result))
            if isinstance(result, Answer):
                response.body_json = json.dumps(exchange.whole(result))
        response.completion.CopyFrom(records.latest)
        return response

    async def generate(self, request: explorer_pb2.GenerateRequest) -> explorer_pb2.GenerateResponse:
        """Sample replies to one prompt."""
        sampling, chat = request.sampling, self._engines.chat
        _check_sampling(sampling)
        assert chat
        prompt = await self._engines.tokenizer_thread(_prompt_tokens, chat, request)
        check_prompt_length(prompt, request.max_prompt_tokens)
        sampled = Request(prompt, sampling.samples, sampling.max_new_tokens, sampling.temperature, sampling.seed)
        sampled.urgent = request.urgent
        engine = self._engines.all[self._engines.choose()]
        version = await engine.generate(sampled, _version(request))
        replies = [
            explorer_pb2.Reply(
                tokens=reply.tokens,
                logprobs=reply.logprobs,
                text=chat.decode(reply.tokens),
                finish_reason=reply.finish_reason or "",
            )
            for reply in sampled.replies
        ]
        return explorer_pb2.GenerateResponse(
            prompt_tokens=prompt,
            replies=replies,
            version=version,
            prefilled_tokens=sampled.prefilled_tokens,
            cached_tokens=sampled.cached_tokens,
        )


class _EpisodeRecords:
    """The completions that a workflow's episode has had so far, which come with its request."""

    def __init__(self, earlier: Sequence[Completion]) -> None:
        self._turns = {reply.turn_key: (completion, reply) for completion in earlier for reply in completion.choices}
        self.latest = Completion()

    async def find_turn(self, turn_keys: list[str]) -> Completion | None:
        for key in reversed(turn_keys):
            if key in self._turns:
                completion, reply = self._turns[key]
                return Completion(prompt_tokens=completion.prompt_tokens, choices=[reply], engine=completion.engine)
        return None

    async def record(self, completion: Completion) -> None:
        self.latest = completion


def _version(request: explorer_pb2.GenerateRequest | explorer_pb2.ConverseRequest) -> int | None:
    return request.version if request.HasField("version") else None


def _with_sampling(query: Query, sampling: Sampling) -> Query:
    """The query with settings that the trainer can score. Of its own, it keeps only a shorter length."""
    length = min(query.max_tokens or sampling.max_new_tokens, sampling.max_new_tokens)
    return replace(query, temperature=sampling.temperature, top_p=1, top_k=0, seed=sampling.seed, max_tokens=length)


def _check_sampling(sampling: Sampling) -> None:
    if not 1 <= sampling.samples <= MAX_SAMPLES:
        raise ValueError(f"samples should be from 1 to {MAX_SAMPLES}")
    if not sampling.max_new_tokens:
        raise ValueError("max_new_tokens should be at least 1")
    if sampling.temperature and not MIN_TEMPERATURE <= sampling.temperature <= MAX_TEMPERATURE:
        raise ValueError(f"temperature should be 0, or from {MIN_TEMPERATURE} to {MAX_TEMPERATURE}")


def _prompt_tokens(chat: Chat, request: explorer_pb2.GenerateRequest) -> list[int]:
    if request.ByteSize() > MAX_ROW_CHARS:
        raise LengthLimitError(f"the prompt is larger than {MAX_ROW_CHARS:,} bytes")
    match request.WhichOneof("prompt"):
        case "text":
            return chat.encode(request.text, request.system)
        case "messages_json":
            messages = json.loads(request.messages_json)
            if not isinstance(messages, list):
                raise ValueError("messages_json should hold a list of messages")
            return chat.encode(messages, request.system)
    return list(request.tokens.ids)
