"""One served request: its prompt, its sampling, and its record in the ledger."""

import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc

from tercet.config import Config
from tercet.config.schema import MIN_TEMPERATURE
from tercet.errors import TercetError
from tercet.rpc import RefusedError
from tercet.v1.episodes_pb2 import Completion, FindTurnRequest, RecordCompletionRequest
from tercet_explorer.engine.pool import Engines
from tercet_explorer.engine.scheduler import Request
from tercet_explorer.engine.torch_engine import PromptTooLongError
from tercet_explorer.serve.choices import Choice
from tercet_explorer.serve.conversations import Conversation, digest
from tercet_explorer.serve.requests import ChatRequest, TextRequest
from tercet_explorer.serve.responses import Json, Responses
from tercet_explorer.serve.templates import Template

AskBuffer = Callable[[str, Any], Awaitable[Any]]


class Completions:
    def __init__(self, config: Config, engines: Engines, template: Template, ask_buffer: AskBuffer) -> None:
        self._config, self._engines, self._template, self._ask_buffer = config, engines, template, ask_buffer
        self._context = engines.all[0].context
        self._pending = 0

    async def complete(self, asked: ChatRequest | TextRequest) -> AsyncGenerator[Json, None]:
        """Yields chunks if `asked.stream`, else the one response. A refusal comes before anything is yielded."""
        if self._pending and self._pending + asked.n > self._config.serve.max_pending:
            problem = f"{self._pending:,} choices are under way, which is the limit (`serve.max_pending`). Try again."
            raise RefusedError(grpc.StatusCode.RESOURCE_EXHAUSTED, problem)
        self._pending += asked.n
        try:
            async with aclosing(self._complete(asked)) as results:
                async for result in results:
                    yield result
        except PromptTooLongError as error:
            param = "messages" if isinstance(asked, ChatRequest) else "prompt"
            raise RefusedError(grpc.StatusCode.OUT_OF_RANGE, f"The prompt is too long: {error}.", param) from None
        except (ValueError, TercetError) as error:
            raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:1000]) from None
        finally:
            self._pending -= asked.n

    async def _complete(self, asked: ChatRequest | TextRequest) -> AsyncGenerator[Json, None]:
        conversation, earlier, prompt = await self._prompt(asked)
        record = self._settings(asked)
        job = self._job(asked, prompt, record)
        one_call = isinstance(asked, ChatRequest) and not asked.parallel_tool_calls
        choices = [
            Choice(reply, self._template, asked.stop, conversation.parser(), one_call=one_call)
            if conversation
            else Choice(reply, self._template, asked.stop, after=prompt[-1:])
            for reply in job.replies
        ]
        responses = Responses(asked, job, choices, self._template, model_name(self._config))
        opening = responses.opening_chunks()

        record.engine = self._engines.choose(earlier.engine if earlier else None)
        engine = self._engines.all[record.engine]
        async with aclosing(engine.follow(job)) as steps:
            async for _ in steps:
                for index, choice in enumerate(choices):
                    if choice.finish_reason:
                        continue
                    progress = choice.advance()
                    if choice.finish_reason and not choice.reply.finish_reason:
                        engine.end(choice.reply)
                    for chunk in (*opening, *responses.chunks(index, progress)) if asked.stream else ():
                        yield chunk
                if all(choice.finish_reason for choice in choices):
                    break

        record.id, record.version = responses.id, job.version
        record.prompt_tokens[:], record.opening = prompt, earlier.opening if earlier else digest(str(prompt))
        record.choices.extend(_recorded(choice, conversation) for choice in choices)
        # Before any finish reason is sent: a client may answer that with feedback at once.
        await self._ask_buffer("RecordCompletion", RecordCompletionRequest(completion=record))
        for result in responses.closing_chunks() if asked.stream else [responses.whole()]:
            yield result

    async def _prompt(
        self, asked: ChatRequest | TextRequest
    ) -> tuple[Conversation | None, Completion | None, list[int]]:
        """The conversation, the turn that it continues, and its token ids."""
        on_thread = self._engines.tokenizer_thread
        if isinstance(asked, TextRequest):
            if not isinstance(asked.prompt, str):
                return None, None, asked.prompt
            self._check_length(asked.prompt)
            return None, None, await on_thread(self._template.chat.encode_raw, asked.prompt)
        conversation, earlier = await on_thread(Conversation, self._template, asked), None
        self._check_length(conversation.text)
        if conversation.turn_keys:
            found = await self._ask_buffer("FindTurn", FindTurnRequest(turn_keys=conversation.turn_keys))
            earlier = found.completion if found.HasField("completion") else None
        return conversation, earlier, await on_thread(conversation.prompt_tokens, earlier)

    def _check_length(self, text: str) -> None:
        """Tokenizing megabytes takes seconds, for which every other request would wait."""
        if len(text) > self._context * self._template.longest_token:
            raise PromptTooLongError(
                f"it has {len(text):,} characters; the model's context is {self._context:,} tokens"
            )

    def _settings(self, asked: ChatRequest | TextRequest) -> Completion:
        rollout = self._config.rollout
        temperature = rollout.temperature if asked.temperature is None else asked.temperature
        wanted: dict[str, Any] = {
            "temperature": temperature if temperature >= MIN_TEMPERATURE else 0,
            "top_p": asked.top_p,
            "top_k": max(0, asked.top_k),
        }
        return Completion(
            **wanted | self._config.serve.sampling.model_dump(exclude_none=True),
            seed=secrets.randbits(64) if asked.seed is None else asked.seed % (1 << 64),
            max_tokens=min(asked.max_completion_tokens or asked.max_tokens or rollout.max_new_tokens, self._context),
            stop=asked.stop,
        )

    def _job(self, asked: ChatRequest | TextRequest, prompt: list[int], settings: Completion) -> Request:
        job = Request(prompt, asked.n, settings.max_tokens, settings.temperature, settings.seed)
        job.top_p, job.top_k = settings.top_p, settings.top_k
        if asked.alternatives is not None:
            job.likeliest = asked.alternatives or int(not settings.temperature)
        job.watched = bool(asked.stream or asked.stop or (isinstance(asked, ChatRequest) and asked.tools))
        return job


def model_name(config: Config) -> str:
    path = config.model.path
    return config.serve.model_name or (path.rpartition("/")[2] if path.startswith("/") else path)


def _recorded(choice: Choice, conversation: Conversation | None) -> Completion.Choice:
    return Completion.Choice(
        tokens=choice.reply.tokens[: choice.length],
        logprobs=choice.reply.logprobs[: choice.length],
        finish_reason=choice.finish_reason or "",
        turn_key=conversation.key_with_reply(choice.text, choice.calls) if conversation else "",
    )
