"""OpenAI's own clients, with the routes that serve mode adds. Nothing here imports torch."""

import asyncio
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import openai

from tercet.net import security

__all__ = ["AsyncClient", "Client"]

Json = dict[str, Any]
Name = str | int | None

_POLL_S = 0.2
# OpenAI's back-off then lasts about half a minute, which rides out a restart of the explorer.
_RETRIES = 8


class Client(openai.OpenAI):
    """An OpenAI client for `tercet serve`. Refusals raise OpenAI's exceptions, such as `openai.NotFoundError`."""

    def __init__(self, base_url: str, *, token: str | None = None, **options: Any) -> None:
        """`base_url` may end in /v1 or not. `token` defaults to TERCET_TOKEN. `options` are OpenAI's."""
        super().__init__(**_settings(base_url, token, options))

    def feedback(self, reward: float, msg_ids: str | Iterable[str], task_id: Name = None, run_id: Name = None) -> Json:
        """Reward the episode made of these completions. Once this returns, no crash can lose it."""
        return self.post("/feedback", cast_to=dict[str, Any], body=_feedback(reward, msg_ids, task_id, run_id))

    def commit(self) -> Json:
        """Make a batch of all rewarded episodes that are in none."""
        return self.post("/commit", cast_to=dict[str, Any], body={"commit_id": uuid.uuid4().hex})

    def metrics(self) -> Json:
        return self.get("/metrics", cast_to=dict[str, Any])

    def wait_for_version(self, version: int = 0, *, timeout_s: float = 600.0) -> None:
        """Until every engine has at least this version. With 0: until the server is ready."""
        for errors in _attempts(version, timeout_s):
            try:
                if _oldest_version(self.with_options(max_retries=0, timeout=timeout_s).metrics()) >= version:
                    return
            except (openai.APIConnectionError, openai.InternalServerError) as error:
                errors.append(error)
            time.sleep(_POLL_S)


class AsyncClient(openai.AsyncOpenAI):
    """Client, for asyncio."""

    def __init__(self, base_url: str, *, token: str | None = None, **options: Any) -> None:
        super().__init__(**_settings(base_url, token, options))

    async def feedback(
        self, reward: float, msg_ids: str | Iterable[str], task_id: Name = None, run_id: Name = None
    ) -> Json:
        return await self.post("/feedback", cast_to=dict[str, Any], body=_feedback(reward, msg_ids, task_id, run_id))

    async def commit(self) -> Json:
        return await self.post("/commit", cast_to=dict[str, Any], body={"commit_id": uuid.uuid4().hex})

    async def metrics(self) -> Json:
        return await self.get("/metrics", cast_to=dict[str, Any])

    async def wait_for_version(self, version: int = 0, *, timeout_s: float = 600.0) -> None:
        for errors in _attempts(version, timeout_s):
            try:
                if _oldest_version(await self.with_options(max_retries=0, timeout=timeout_s).metrics()) >= version:
                    return
            except (openai.APIConnectionError, openai.InternalServerError) as error:
                errors.append(error)
            await asyncio.sleep(_POLL_S)


def _settings(base_url: str, token: str | None, options: Json) -> Json:
    root = str(base_url).rstrip("/").removesuffix("/v1")
    # Always a key, or OpenAI's client would send this server the user's OPENAI_API_KEY.
    key = token or options.get("api_key") or security.token() or "none"
    return {"max_retries": _RETRIES} | options | {"base_url": f"{root}/v1", "api_key": key}


def _feedback(reward: float, msg_ids: str | Iterable[str], task_id: Name, run_id: Name) -> Json:
    ids = [msg_ids] if isinstance(msg_ids, str) else list(msg_ids)
    names = {key: str(name) for key, name in (("task_id", task_id), ("run_id", run_id)) if name is not None}
    return {"reward": float(reward), "msg_ids": ids, **names}


def _attempts(version: int, timeout_s: float) -> Iterator[list[Exception]]:
    """Each comes with a list for its error."""
    deadline, errors = time.monotonic() + timeout_s, list[Exception]()
    while time.monotonic() < deadline:
        yield (errors := [])
    cause = f" The last attempt failed: {errors[0].__cause__ or errors[0]}" if errors else ""
    raise TimeoutError(f"The server's engines did not all reach version {version} in {timeout_s:g} s.{cause}")


def _oldest_version(metrics: Json) -> int:
    return min(int(value) for key, value in metrics.items() if key.endswith("/model_version"))
