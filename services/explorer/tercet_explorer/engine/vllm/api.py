"""The HTTP routes of one vLLM server."""

import json
import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp

from tercet.errors import TercetError, first_line

HEALTH_TIMEOUT_S = 60
NEEDED = (
    "Start it with VLLM_SERVER_DEV_MODE=1 and --logprobs-mode processed_logprobs; "
    "for LoRA, also with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora."
)
_SILENCE_S = 600
_CONNECT_TIMEOUT_S = 10
_KEEP_ALIVE_S = 2  # the server closes an idle connection after 5 s
_MAX_LINE_BYTES = 1 << 22  # an event with the prompt's ids is one line


class ServerError(Exception):
    """The server is gone or broken, which starting it again may mend."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # of its answer, if it gave one


class Api:
    """A client for one server. Its calls raise ServerError for what a restart may mend."""

    def __init__(self, url: str, timeout_s: float, socket: Path | None = None) -> None:
        """`url` is empty for a server that Tercet starts, until it has one. A Unix `socket` replaces its host."""
        self.url, self._timeout_s = url, timeout_s
        self._hint = f" {NEEDED}" if url else ""
        key = os.environ.get("VLLM_API_KEY")
        pool: dict[str, Any] = {"limit": 0, "keepalive_timeout": _KEEP_ALIVE_S}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(str(socket), **pool) if socket else aiohttp.TCPConnector(**pool),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S, sock_read=_SILENCE_S),
            headers={"Authorization": f"Bearer {key}"} if key else None,
            read_bufsize=_MAX_LINE_BYTES,
        )

    async def close(self) -> None:
        await self._session.close()

    async def call(self, route: str, body: dict[str, Any] | None = None, timeout_s: float | None = None) -> bytes:
        """POST `body` to a route, or GET the route if there is none."""
        timeout = aiohttp.ClientTimeout(total=timeout_s or self._timeout_s)
        async with self._request(route, body, timeout=timeout) as response:
            return await response.read()

    async def load_adapter(self, name: str, folder: Path, *, fused_experts: bool) -> None:
        body = {"lora_name": name, "lora_path": str(folder), "is_3d_lora_weight": fused_experts}
        await self.call("/v1/load_lora_adapter", body)

    async def unload_adapter(self, name: str) -> None:
        await self.call("/v1/unload_lora_adapter", {"lora_name": name})

    async def complete(self, model: str, salt: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        """Sample one reply, and yield the `choice` of each event as it comes. Closing the generator aborts it.

        Only requests with the same `salt` share cached prefixes.
        """
        body = body | {"model": model, "cache_salt": salt, "stream": True}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True, "ignore_eos": True}
        body |= {"min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
        async with self._request("/v1/completions", body) as response:
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise ServerError(f"it answered {event['error']}")
                for choice in event["choices"]:
                    yield choice

    async def likeliest(self, model: str, salt: str, prompt: list[int], **sampling: float) -> list[float]:
        """The five highest log-probabilities of the token after `prompt`, and the drawn token's, highest first."""
        body = {"prompt": prompt, "max_tokens": 1, "logprobs": 5, **sampling}
        positions = []
        async for choice in self.complete(model, salt, body):
            if choice["logprobs"]:
                positions += choice["logprobs"]["top_logprobs"]
        if not positions:
            raise ServerError("it cut a reply short")
        return sorted(positions[0].values(), reverse=True)

    @asynccontextmanager
    async def _request(self, route: str, body: Any, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            method = "GET" if body is None else "POST"
            async with self._session.request(method, self.url + route, json=body, **options) as response:
                if response.status == 401:
                    raise TercetError(f"vLLM at {self.url} needs its key in VLLM_API_KEY.")
                if response.status == 404 and not route.startswith("/v1/"):
                    raise TercetError(f"{self.url} has no route {route}. It should be vLLM 0.32 or newer. {NEEDED}")
                if response.status == 400 and route == "/v1/completions":
                    raise ValueError(f"vLLM refused the request: {await response.text():.500}")
                if response.status != 200:
                    hint = self._hint if response.status == 404 else ""
                    message = f"{route} answered {response.status}: {await response.text():.1000}{hint}"
                    raise ServerError(message, response.status)
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerError(f"{route} failed: {first_line(error)}") from None
