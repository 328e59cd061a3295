"""One vLLM server over HTTP, started here or given by its URL: get weights into it, and tokens out."""

import asyncio
import json
import logging
import math
import os
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp

from tercet import scratch
from tercet.config import Config
from tercet.errors import TercetError, first_line
from tercet.models import lora
from tercet.models.loading import choose_device
from tercet_explorer.engine.vllm.process import ServerProcess
from tercet_explorer.engine.vllm.untying import tied_weights, untie

log = logging.getLogger(__name__)

_SILENCE_S = 600
_HEALTH_TIMEOUT_S = 60
_NEEDED = (
    "Start it with VLLM_SERVER_DEV_MODE=1 and --logprobs-mode processed_logprobs; "
    "for LoRA, also with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora."
)


class ServerError(Exception):
    """The server is gone or broken, which starting it again may mend."""


class Server:
    def __init__(self, config: Config, index: int) -> None:
        self._config, self._settings = config, config.rollout.vllm
        urls = self._settings.urls
        self._process = None if urls else ServerProcess(config, index)
        self.url = urls[index].rstrip("/").removesuffix("/v1") if urls else ""
        key = os.environ.get("VLLM_API_KEY")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # the server closes idle ones after 5 s
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=_SILENCE_S),
            headers={"Authorization": f"Bearer {key}"} if key else None,
            read_bufsize=1 << 22,  # an event with the prompt's ids is one line
        )
        self._base = self._adapter = ""
        self._label = ""  # names the weights that it holds; empty while those are unknown
        self._tied: dict[str, str] | None = None
        self.context = 0

    async def close(self) -> None:
        if self._process:
            await self._process.close()
        await self._session.close()

    def give_up(self) -> None:
        """The next `hold` starts it again, or waits for whoever runs it to do so."""
        self._label = ""
        if self._process:
            self._process.kill()

    def last_words(self) -> str:
        return self._process.last_words() if self._process else ""

    async def hold(self, folder: Path | None) -> None:
        """Have it answer with these weights, or the untrained ones. What it is sampling is aborted."""
        adapter = folder if folder and lora.is_adapter(folder) else None
        whole = await asyncio.to_thread(self._for_vllm, folder) if folder and not adapter else self._config.model.path
        is_new, self._label = not self._label, ""
        if is_new:
            await self._connect(whole)
            await self._check_reloading(None if adapter else folder)
        if (is_new and not self._process) or not (is_new or adapter):
            await self._call("/pause?mode=abort", {})
            await self._call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": whole}})
            await self._call("/resume", {})
        label = f"tercet-{uuid.uuid4().hex}"
        if self._adapter:
            await self._call("/v1/unload_lora_adapter", {"lora_name": self._adapter})
        self._adapter = label if adapter else ""
        if adapter:
            await self._call("/v1/load_lora_adapter", {"lora_name": label, "lora_path": str(adapter)})
        await self._call("/update_weight_version", {"new_version": label})
        self._label = label
        if is_new and not self._process:
            await self._check_logprobs()

    async def check(self) -> None:
        """Raises unless it is up and has our weights: one that restarted by itself would answer with others."""
        if self._process and not self._process.is_alive:
            raise ServerError("it exited")
        if json.loads(await self._call("/weight_info", timeout_s=_HEALTH_TIMEOUT_S))["weight_version"] != self._label:
            raise ServerError("it holds other weights than it was given")

    async def sleep(self) -> None:
        await self._call("/sleep?level=1", {})

    async def wake(self) -> None:
        await self._call("/wake_up", {})

    async def complete(self, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        """Yields the one choice's new tokens as they come. Closing it aborts the request."""
        # With its own salt, a version never gets the prefixes that another has cached.
        body = body | {"model": self._adapter or self._base, "cache_salt": self._label, "stream": True}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True, "ignore_eos": True}
        body |= {"min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
        async with self._request("/v1/completions", body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    if "error" in (event := json.loads(line[6:])):
                        raise ServerError(f"it answered {event['error']}")
                    for choice in event["choices"]:
                        yield choice

    def _for_vllm(self, folder: Path) -> str:
        if self._tied is None:
            self._tied = tied_weights(self._config, folder)
        if self._tied and self._process and choose_device(self._config).type == "cpu":
            return str(untie(folder, self._tied, scratch.folder() / f"untied-{id(self)}"))
        return str(folder)

    async def _check_reloading(self, folder: Path | None) -> None:
        if folder and self._tied and not self._process and b"device_config=cpu" in await self._call("/server_info"):
            raise TercetError(
                f"vLLM at {self.url} runs on a CPU, where it does not reload this model's tied output layer. "
                "Have Tercet start it, with `rollout.vllm.python`."
            )

    async def _connect(self, model: str) -> None:
        if self._process:
            self.url = await self._process.start(model)
            log.info("Starting vLLM at %s", self.url)
        deadline = time.monotonic() + self._settings.start_timeout_s
        while True:
            try:
                await self._call("/health", timeout_s=5)
                break
            except ServerError as error:
                if self._process and not self._process.is_alive:
                    raise ServerError("it exited while it started") from None
                if time.monotonic() > deadline:
                    raise TercetError(
                        f"Waited {self._settings.start_timeout_s:g} s (`rollout.vllm.start_timeout_s`) for vLLM at "
                        f"{self.url}: {error}\n{self.last_words()}"
                    ) from None
                await asyncio.sleep(0.25)
        models = json.loads(await self._call("/v1/models"))["data"]
        self._base, self.context, self._adapter = models[0]["id"], models[0]["max_model_len"], ""
        for left_behind in (each["id"] for each in models[1:] if each["id"].startswith("tercet-")):
            await self._call("/v1/unload_lora_adapter", {"lora_name": left_behind})
        if json.loads(await self._call("/is_sleeping"))["is_sleeping"]:
            await self.wake()

    async def _check_logprobs(self) -> None:
        """With a `top_k` of 1 the likeliest tokens have all the probability, in the distribution drawn from."""
        trial = {"prompt": [0], "max_tokens": 1, "temperature": 2, "top_k": 1, "logprobs": 5}
        found = [each async for choice in self.complete(trial) for each in choice["logprobs"]["top_logprobs"]]
        if sum(math.exp(value) for value in found[0].values() if value == max(found[0].values())) < 0.9999:
            raise TercetError(f"vLLM at {self.url} does not report the distribution that it samples from. {_NEEDED}")

    async def _call(self, route: str, body: dict[str, Any] | None = None, timeout_s: float | None = None) -> bytes:
        timeout = aiohttp.ClientTimeout(total=timeout_s or self._settings.start_timeout_s)
        async with self._request(route, body, timeout=timeout) as response:
            return await response.read()

    @asynccontextmanager
    async def _request(self, route: str, body: Any, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            method = "GET" if body is None else "POST"
            async with self._session.request(method, self.url + route, json=body, **options) as response:
                if response.status == 401:
                    raise TercetError(f"vLLM at {self.url} needs its key in VLLM_API_KEY.")
                if response.status == 404 and not route.startswith("/v1/"):
                    raise TercetError(f"{self.url} has no route {route}. It should be vLLM 0.32 or newer. {_NEEDED}")
                if response.status == 400 and route == "/v1/completions":
                    raise ValueError(f"vLLM refused the request: {await response.text():.500}")
                if response.status != 200:
                    hint = f" {_NEEDED}" if response.status == 404 and not self._process else ""
                    raise ServerError(f"{route} answered {response.status}: {await response.text():.500}{hint}")
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerError(f"{route} failed: {first_line(error)}") from None
