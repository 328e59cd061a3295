"""The explorer service: a gRPC shell over the engines, and the loop that feeds them."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

import grpc

from tercet import demonstrations, rpc, wire
from tercet.chat import Chat
from tercet.config import Config
from tercet.config.base import MAX_SAMPLES, MAX_TEMPERATURE, MIN_TEMPERATURE
from tercet.data.shards import MAX_ROW_CHARS
from tercet.errors import TercetError
from tercet.experience import TRAIN_TABLE, Group
from tercet.service import Addresses, until_first_ends
from tercet.v1 import explorer_pb2, explorer_pb2_grpc
from tercet.v1.buffer_pb2_grpc import BufferServiceStub
from tercet.v1.common_pb2 import Sampling
from tercet.v1.episodes_pb2 import Completion
from tercet.v1.episodes_pb2_grpc import EpisodeServiceStub
from tercet.versions import Versions
from tercet_explorer.claims import Claims
from tercet_explorer.engine.base import PromptTooLongError, Request, WrongVersionError, check_prompt_length
from tercet_explorer.engine.pool import Engines
from tercet_explorer.fetching import fetch
from tercet_explorer.serve.completions import Completions
from tercet_explorer.serve.endpoint import Endpoint
from tercet_explorer.serve.grpc_shell import ServeCalls
from tercet_explorer.serve.requests import parse_either


class Explorer(ServeCalls, explorer_pb2_grpc.ExplorerServiceServicer):
    def __init__(self, config: Config, addresses: Addresses, buffer: grpc.aio.Channel) -> None:
        self._config, self._listen = config, addresses.listen
        self._engines, self._endpoint = (
            Engines(config, Versions(config.run_dir, partial(fetch, addresses.buffer))),
            None,
        )
        self._completions = Completions(config, self._engines)
        self._main: Claims | Endpoint
        ledger, address = BufferServiceStub(buffer), addresses.reachable
        if config.mode == "serve":
            self._main = self._endpoint = Endpoint(config, self._engines, ledger, EpisodeServiceStub(buffer), address)
        else:
            self._main = Claims(config, ledger, addresses.redis, address, self._engines.load)

    async def run(self) -> None:
        servicer = explorer_pb2_grpc.add_ExplorerServiceServicer_to_server, self
        async with rpc.serving(self._listen, servicer, healthy=not self._endpoint) as set_health:
            loops = [self._engines.run(), self._main.run()]
            if self._endpoint:
                from tercet_explorer.serve.http_shell import serve_http

                loops += [serve_http(self._config.serve, self._endpoint), self._endpoint.report_health(set_health)]
            await until_first_ends(*loops)

    async def Notify(self, request: explorer_pb2.NotifyRequest, context: rpc.Context) -> explorer_pb2.NotifyResponse:
        self._main.wake()
        return explorer_pb2.NotifyResponse()

    async def Sleep(self, request: explorer_pb2.SleepRequest, context: rpc.Context) -> explorer_pb2.SleepResponse:
        while isinstance(self._main, Claims) and self._main.is_busy:
            await asyncio.sleep(0.02)
        await asyncio.gather(*(engine.sleep() for engine in self._engines.all))
        return explorer_pb2.SleepResponse()

    async def Generate(
        self, request: explorer_pb2.GenerateRequest, context: rpc.Context
    ) -> explorer_pb2.GenerateResponse:
        async with self._loaded(context) as chat:
            return await self._generate(chat, request)

    async def Converse(
        self, request: explorer_pb2.ConverseRequest, context: rpc.Context
    ) -> explorer_pb2.ConverseResponse:
        async with self._loaded(context):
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

    async def Tokenize(
        self, request: explorer_pb2.TokenizeRequest, context: rpc.Context
    ) -> explorer_pb2.TokenizeResponse:
        async with self._loaded(context) as chat:
            try:
                experiences = await self._engines.tokenizer_thread(
                    demonstrations.encode, chat, **json.loads(request.row_json)
                )
            except (TypeError, LookupError, AttributeError) as error:
                raise ValueError(f"row_json is not as the proto describes it: {error}") from None
            if (length := max(len(each.tokens) for each in experiences)) > (
                context_size := self._engines.all[0].context
            ):
                raise PromptTooLongError(f"it has {length:,} tokens; the model's context is {context_size:,}")
        return explorer_pb2.TokenizeResponse(group=wire.encode_group(Group(experiences, table=TRAIN_TABLE)))

    @asynccontextmanager
    async def _loaded(self, context: rpc.Context) -> AsyncIterator[Chat]:
        """Also answers a caller's mistake with its gRPC status."""
        try:
            if not self._engines.chat or self._engines.all[0].version is None:
                raise WrongVersionError("the explorer holds no weights yet")
            yield self._engines.chat
        except WrongVersionError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except PromptTooLongError as error:
            await context.abort(grpc.StatusCode.OUT_OF_RANGE, str(error))
        except rpc.RefusedError as error:
            await context.abort(error.code, str(error))
        except (ValueError, RecursionError, TercetError) as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:1000])

    async def _generate(self, chat: Chat, request: explorer_pb2.GenerateRequest) -> explorer_pb2.GenerateResponse:
        sampling = _checked(request.sampling)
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
        return explorer_pb2.GenerateResponse(prompt_tokens=prompt, replies=replies, version=version)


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
        raise PromptTooLongError(f"the prompt is larger than {MAX_ROW_CHARS:,} bytes")
    match request.WhichOneof("prompt"):
        case "text":
            return chat.encode(request.text, request.system)
        case "messages_json":
            if not isinstance(messages := json.loads(request.messages_json), list):
                raise ValueError("messages_json should hold a list of messages")
            return chat.encode(messages, request.system)
    return list(request.tokens.ids)
