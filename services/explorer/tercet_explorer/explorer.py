"""The explorer service: a gRPC shell over the engines, and the loop that feeds them."""

import json

import grpc

from tercet import rpc
from tercet.chat import Chat
from tercet.config import Config
from tercet.config.schema import MAX_SAMPLES, MAX_TEMPERATURE, MIN_TEMPERATURE
from tercet.errors import TercetError
from tercet.service import Addresses, until_first_ends
from tercet.tasks import MAX_ROW_CHARS
from tercet.v1 import explorer_pb2, explorer_pb2_grpc
from tercet.v1.buffer_pb2_grpc import BufferServiceStub
from tercet.v1.common_pb2 import Sampling
from tercet.v1.episodes_pb2_grpc import EpisodeServiceStub
from tercet_explorer.claims import Claims
from tercet_explorer.engine.pool import Engines
from tercet_explorer.engine.scheduler import Request
from tercet_explorer.engine.torch_engine import PromptTooLongError, WrongVersionError
from tercet_explorer.serve.endpoint import Endpoint
from tercet_explorer.serve.grpc_shell import ServeCalls


class Explorer(ServeCalls, explorer_pb2_grpc.ExplorerServiceServicer):
    def __init__(self, config: Config, addresses: Addresses, buffer: grpc.aio.Channel) -> None:
        self._config, self._listen = config, addresses.listen
        self._engines, self._endpoint = Engines(config), None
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

    async def Generate(
        self, request: explorer_pb2.GenerateRequest, context: rpc.Context
    ) -> explorer_pb2.GenerateResponse:
        try:
            return await self._generate(request)
        except WrongVersionError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except PromptTooLongError as error:
            await context.abort(grpc.StatusCode.OUT_OF_RANGE, str(error))
        except (ValueError, RecursionError, TercetError) as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:1000])

    async def _generate(self, request: explorer_pb2.GenerateRequest) -> explorer_pb2.GenerateResponse:
        if not (chat := self._engines.chat):
            raise WrongVersionError("the explorer holds no weights yet")
        sampling = _checked(request.sampling)
        prompt = await self._engines.tokenizer_thread(_prompt_tokens, chat, request)
        job = Request(prompt, sampling.samples, sampling.max_new_tokens, sampling.temperature, sampling.seed)
        engine = self._engines.all[self._engines.choose()]
        version = await engine.generate(job, request.version if request.HasField("version") else None)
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
            return chat.encode(request.text)
        case "messages_json":
            if not isinstance(messages := json.loads(request.messages_json), list):
                raise ValueError("messages_json should hold a list of messages")
            return chat.encode(messages)
    return list(request.tokens.ids)
