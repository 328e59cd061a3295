"""What a workflow asks of the explorer. Call it only once the engines have weights."""

import json
from collections.abc import Sequence

from tercet.chat.renderer import Chat
from tercet.config import Config
from tercet.config.base import MAX_SAMPLES, MAX_TEMPERATURE, MIN_TEMPERATURE
from tercet.data.shards import MAX_ROW_CHARS
from tercet.v1 import explorer_pb2
from tercet.v1.common_pb2 import Sampling
from tercet.v1.episodes_pb2 import Completion
from tercet_explorer.engine.base import LengthLimitError, Request, check_prompt_length
from tercet_explorer.engine.pool import Engines
from tercet_explorer.serve.completions import Completions
from tercet_explorer.serve.requests import parse_either


class Generation:
    def __init__(self, config: Config, engines: Engines) -> None:
        self._engines, self._completions = engines, Completions(config, engines)

    async def converse(self, request: explorer_pb2.ConverseRequest) -> explorer_pb2.ConverseResponse:
        sampling, asked, records = (
            _checked(request.sampling),
            parse_either(request.body_json),
            _Given(request.earlier),
        )
        length = min(
            asked.max_completion_tokens or asked.max_tokens or sampling.max_new_tokens, sampling.max_new_tokens
        )
        asked.temperature, asked.top_p, asked.top_k = sampling.temperature, 1, 0
        asked.seed, asked.max_completion_tokens = sampling.seed, length
        limit = 0 if request.earlier else request.max_prompt_tokens
        *chunks, whole = [
            json.dumps(each) async for each in self._completions.complete(asked, records, _version(request), limit)
        ]
        return explorer_pb2.ConverseResponse(completion=records.latest, body_json=whole, chunks_json=chunks)

    async def generate(self, request: explorer_pb2.GenerateRequest) -> explorer_pb2.GenerateResponse:
        sampling, chat = _checked(request.sampling), self._engines.chat
        assert chat
        prompt = await self._engines.tokenizer_thread(_prompt_tokens, chat, request)
        check_prompt_length(prompt, request.max_prompt_tokens)
        job = Request(prompt, sampling.samples, sampling.max_new_tokens, sampling.temperature, sampling.seed)
        engine = self._engines.all[self._engines.choose()]
        version = await engine.generate(job, _version(request))
        replies = [
            explorer_pb2.Reply(
                tokens=reply.tokens,
                logprobs=reply.logprobs,
                text=chat.decode(reply.tokens),
                finish_reason=reply.finish_reason or "",
            )
            for reply in job.replies
        ]
        return explorer_pb2.GenerateResponse(
            prompt_tokens=prompt,
            replies=replies,
            version=version,
            prefilled_tokens=job.prefilled_tokens,
            cached_tokens=job.cached_tokens,
        )


class _Given:
    """The completions that a workflow's episode has had so far."""

    wants_whole = True

    def __init__(self, earlier: Sequence[Completion]) -> None:
        self._turns = {choice.turn_key: (each, choice) for each in earlier for choice in each.choices}
        self.latest = Completion()

    async def find_turn(self, turn_keys: list[str]) -> Completion | None:
        if not (known := [self._turns[key] for key in turn_keys if key in self._turns]):
            return None
        completion, choice = known[-1]
        return Completion(prompt_tokens=completion.prompt_tokens, choices=[choice], engine=completion.engine)

    async def record(self, completion: Completion) -> None:
        self.latest = completion


def _version(request: explorer_pb2.GenerateRequest | explorer_pb2.ConverseRequest) -> int | None:
    return request.version if request.HasField("version") else None


def _checked(sampling: Sampling) -> Sampling:
    if not 1 <= sampling.samples <= MAX_SAMPLES:
        raise ValueError(f"samples should be from 1 to {MAX_SAMPLES}")
    if not sampling.max_new_tokens:
        raise ValueError("max_new_tokens should be at least 1")
    if sampling.temperature and not MIN_TEMPERATURE <= sampling.temperature <= MAX_TEMPERATURE:
        raise ValueError(f"temperature should be 0, or from {MIN_TEMPERATURE} to {MAX_TEMPERATURE}")
    return sampling


def _prompt_tokens(chat: Chat, request: explorer_pb2.GenerateRequest) -> list[int]:
    if request.ByteSize() > MAX_ROW_CHARS:
        raise LengthLimitError(f"the prompt is larger than {MAX_ROW_CHARS:,} bytes")
    match request.WhichOneof("prompt"):
        case "text":
            return chat.encode(request.text, request.system)
        case "messages_json":
            if not isinstance(messages := json.loads(request.messages_json), list):
                raise ValueError("messages_json should hold a list of messages")
            return chat.encode(messages, request.system)
    return list(request.tokens.ids)
