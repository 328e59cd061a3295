"""The explorer service: a gRPC shell over the engine and the claim loop."""

import json
from typing import TYPE_CHECKING

import grpc

from tercet import rpc
from tercet.chat import Chat
from tercet.config import Config
from tercet.config.schema import MAX_SAMPLES, MAX_TEMPERATURE, MIN_TEMPERATURE
from tercet.errors import TercetError
from tercet.service import Addresses, SerialThread, until_first_ends
from tercet.tasks import MAX_ROW_CHARS
from tercet.v1 import explorer_pb2, explorer_pb2_grpc
from tercet.v1.common_pb2 import Sampling, Snapshot
from tercet_explorer.claims import Claims
from tercet_explorer.engine.scheduler import Request
from tercet_explorer.engine.torch_engine import PromptTooLongError, TorchEngine, WrongVersionError

if TYPE_CHECKING:
    from tercet.v1.buffer_pb2_grpc import BufferServiceAsyncStub


class Explorer(explorer_pb2_grpc.ExplorerServiceServicer):
    def __init__(self, config: Config, addresses: Addresses, buffer: "BufferServiceAsyncStub") -> None:
        self._config, self._listen = config, addresses.listen
        self._engine = TorchEngine(config)
        self._claims = Claims(config, buffer, addresses.redis, addresses.reachable, self._load)
        self._tokenizer_thread = SerialThread("tokenizer")
        self._chat: Chat | None = None

    async def run(self) -> None:
        async with rpc.serving(self._listen, (explorer_pb2_grpc.add_ExplorerServiceServicer_to_server, self)):
            await until_first_ends(self._engine.run(), self._claims.run())

    async def Notify(self, request: explorer_pb2.NotifyRequest, context: rpc.Context) -> explorer_pb2.NotifyResponse:
        self._claims.wake()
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
        if not (chat := self._chat):
            raise WrongVersionError("the explorer holds no weights yet")
        sampling = _checked(request.sampling)
        prompt = await self._tokenizer_thread(_prompt_tokens, chat, request)
        job = Request(prompt, sampling.samples, sampling.max_new_tokens, sampling.temperature, sampling.seed)
        version = await self._engine.generate(job, request.version if request.HasField("version") else None)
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

    async def _load(self, weights: Snapshot) -> None:
        self._chat = self._chat or await self._tokenizer_thread(Chat.of_run, self._config)
        folder = self._config.run_dir / weights.folder if weights.folder else None
        await self._engine.load(folder, weights.step, self._chat.tokenizer.eos_token_id)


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
