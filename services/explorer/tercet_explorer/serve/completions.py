"""One OpenAI request, from an agent or a workflow: its prompt, its sampling, and its record."""

import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import cached_property
from typing import Protocol

import grpc

from tercet.config import Config
from tercet.config.base import MIN_TEMPERATURE
from tercet.errors import TercetError
from tercet.net.rpc import RefusedError
from tercet.v1.episodes_pb2 import Completion
from tercet_explorer.engine.base import LengthLimitError, Request, check_prompt_length
from tercet_explorer.engine.pool import Engines
from tercet_explorer.serve.conversations import Conversation, digest
from tercet_explorer.serve.reading import Choice
from tercet_explorer.serve.requests import ChatRequest, TextRequest
from tercet_explorer.serve.responses import Json, Responses
from tercet_explorer.serve.templates import Template


class Records(Protocol):
    """Where completions are kept: the ledger in serve mode, and the caller for a workflow."""

    wants_whole: bool  # after the chunks of a stream

    async def find_turn(self, turn_keys: list[str]) -> Completion | None: ...

    async def record(self, completion: Completion) -> None: ...


class Completions:
    def __init__(self, config: Config, engines: Engines) -> None:
        self._config, self._engines = config, engines

    @cached_property
    def _template(self) -> Template:
        assert self._engines.chat
        return Template(self._engines.chat, self._engines.all[0].end_tokens)

    @property
    def _context(self) -> int:
        return self._engines.all[0].context

    async def complete(
        self, asked: ChatRequest | TextRequest, records: Records, version: int | None = None, max_prompt_tokens: int = 0
    ) -> AsyncGenerator[Json, None]:
        """Yields chunks if `asked.stream`, else the one response. A refusal comes before anything is yielded.

        Call it only once an engine has weights.
        """
        try:
            async with aclosing(self._complete(asked, records, version, max_prompt_tokens)) as results:
                async for result in results:
                    yield result
        except LengthLimitError as error:
            param = "messages" if isinstance(asked, ChatRequest) else "prompt"
            raise RefusedError(grpc.StatusCode.OUT_OF_RANGE, f"The prompt is too long: {error}.", param) from None
        except (ValueError, TercetError) as error:
            raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:1000]) from None

    async def _complete(
        self, asked: ChatRequest | TextRequest, records: Records, version: int | None, max_prompt_tokens: int
    ) -> AsyncGenerator[Json, None]:
        conversation, earlier, prompt = await self._prompt(asked, records)
        check_prompt_length(prompt, max_prompt_tokens)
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
        async with aclosing(engine.follow(job, version)) as steps:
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
        record.prefilled_tokens, record.cached_tokens = job.prefilled_tokens, job.cached_tokens
        record.prompt_tokens[:], record.opening = prompt, earlier.opening if earlier else digest(str(prompt))
        record.choices.extend(_recorded(choice, conversation) for choice in choices)
        await records.record(record)  # before any finish reason is sent: a client may answer that with feedback at once
        for result in responses.closing_chunks() if asked.stream else ():
            yield result
        if not asked.stream or records.wants_whole:
            yield responses.whole()

    async def _prompt(
        self, asked: ChatRequest | TextRequest, records: Records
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
            earlier = await records.find_turn(conversation.turn_keys)
        return conversation, earlier, await on_thread(conversation.prompt_tokens, earlier)

    def _check_length(self, text: str) -> None:
        """Tokenizing megabytes takes seconds, for which every other request would wait."""
        if len(text) > self._context * self._template.longest_token:
            raise LengthLimitError(f"it has {len(text):,} characters; the model's context is {self._context:,} tokens")

    def _settings(self, asked: ChatRequest | TextRequest) -> Completion:
        rollout = self._config.rollout
        temperature = rollout.temperature if asked.temperature is None else asked.temperature
        return Completion(
            temperature=temperature if temperature >= MIN_TEMPERATURE else 0,
            top_p=asked.top_p,
            top_k=max(0, asked.top_k),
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
