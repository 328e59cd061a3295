"""OpenAI's shapes for a completion, whole or in chunks."""

import json
import math
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from tercet_explorer.engine.base import Request
from tercet_explorer.serve.reading import Choice, Progress
from tercet_explorer.serve.requests import ChatRequest, CompletionRequest
from tercet_explorer.serve.templates import Template

Json = dict[str, Any]


class Responses:
    def __init__(
        self, asked: CompletionRequest, job: Request, choices: Sequence[Choice], template: Template, model: str
    ) -> None:
        self._asked, self._job, self._choices, self._template, self._model = asked, job, choices, template, model
        self._is_chat = isinstance(asked, ChatRequest)
        self._created = int(time.time())
        self._offsets = [0] * len(choices)
        self.id = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}"

    def whole(self) -> Json:
        bodies = []
        for index, choice in enumerate(self._choices):
            message: Json = {"role": "assistant", "content": choice.text or (None if choice.calls else "")}
            if calls := [_call(call.id, call.name, call.arguments) for call in choice.calls]:
                message["tool_calls"] = calls
            body = {"message": message} if self._is_chat else {"text": choice.text}
            bodies.append(self._choice(index, body, choice.whole(), choice.finish_reason))
        return self._envelope("chat.completion", bodies) | self._totals()

    def opening_chunks(self) -> Iterator[Json]:
        for index in range(len(self._choices)) if self._is_chat else ():
            yield self._chunk(index, {"role": "assistant", "content": ""})

    def chunks(self, index: int, progress: Progress) -> Iterator[Json]:
        if progress.text or (
            progress.positions and (self._asked.alternatives is not None or self._asked.return_token_ids)
        ):
            yield self._chunk(index, {"content": progress.text}, progress)
        for place, call in progress.calls:
            whole = _call(call.id, call.name, call.arguments)
            arguments, whole["function"]["arguments"] = whole["function"]["arguments"], ""
            yield self._chunk(index, {"tool_calls": [{"index": place, **whole}]})
            yield self._chunk(index, {"tool_calls": [{"index": place, "function": {"arguments": arguments}}]})

    def closing_chunks(self) -> Iterator[Json]:
        for index, choice in enumerate(self._choices):
            yield self._chunk(index, {}, finish_reason=choice.finish_reason)
        if self._asked.stream_options.include_usage:
            yield self._envelope("chat.completion.chunk", []) | self._totals()

    def _chunk(
        self, index: int, delta: Json, progress: Progress | None = None, finish_reason: str | None = None
    ) -> Json:
        body = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
        return self._envelope("chat.completion.chunk", [self._choice(index, body, progress, finish_reason)])

    def _envelope(self, chat_object: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": chat_object if self._is_chat else "text_completion",
            "created": self._created,
            "model": self._model,
            "system_fingerprint": f"version-{self._job.version}",
            "choices": choices,
        }

    def _totals(self) -> Json:
        prompt, sampled = len(self._job.prompt), sum(choice.length for choice in self._choices)
        usage = {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
        return {"usage": usage} | ({"prompt_token_ids": list(self._job.prompt)} if self._asked.return_token_ids else {})

    def _choice(self, index: int, body: Json, progress: Progress | None, finish_reason: str | None) -> Json:
        choice = {"index": index, **body, "logprobs": None, "finish_reason": finish_reason}
        if progress and self._asked.alternatives is not None:
            choice["logprobs"] = self._logprobs(index, progress.positions)
        if progress and self._asked.return_token_ids:
            choice["token_ids"] = [self._choices[index].reply.tokens[position] for position in progress.positions]
        return choice

    def _logprobs(self, index: int, positions: range) -> Json:
        reply, entries = self._choices[index].reply, []
        for position in positions:
            likeliest = reply.likeliest[position] if reply.likeliest else []
            logprob = reply.logprobs[position] if self._job.temperature else likeliest[0][1]
            others = [self._entry(*pair) for pair in likeliest[: self._asked.alternatives] if math.isfinite(pair[1])]
            entries.append(self._entry(reply.tokens[position], logprob) | {"top_logprobs": others})
        if self._is_chat:
            return {"content": entries}
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(entry["token"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{each["token"]: each["logprob"] for each in entry["top_logprobs"]} for entry in entries],
            "text_offset": offsets,
        }

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._template.decode([token])
        return {"token": text, "logprob": logprob, "bytes": list(self._template.bytes_of(token, text))}


def _call(call_id: str, name: str, arguments: Json) -> Json:
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": call_id, "type": "function", "function": function}
