"""The HTTP server behind the episodes' URLs."""

import asyncio
import json
import socket
from collections.abc import Mapping
from typing import Any

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from tercet.errors import TercetError
from tercet.net import browsers, http_server
from tercet.net.rpc import RefusedError
from tercet.workflows.episodes import Episode, PromptTooLongError
from tercet_explorer.apis import openai
from tercet_explorer.apis.bodies import BODY, read_json, without_blocking

_ROUTES = {("GET", "models"), ("POST", "chat/completions"), ("POST", "completions")}


def start_server(listener: socket.socket, episodes: Mapping[str, Episode]) -> None:
    """Serve each episode under /NAME/v1, for as long as it is in `episodes`."""

    async def answer(request: Request) -> Response:
        if objection := browsers.objection(request.method, request.headers):
            return _refusal(403, objection, "forbidden")
        name, _, route = request.path_params["path"].strip("/").partition("/v1/")
        episode = episodes.get(name)
        if episode is None or (request.method, route) not in _ROUTES:
            return _refusal(404, "An episode's URL serves /chat/completions, /completions and /models.")
        if route == "models":
            return _response(json.dumps({"object": "list", "data": [openai.model_body("policy", created=0)]}))
        return await _complete(episode, request)

    app = Starlette(routes=[Route("/{path:path}", answer, methods=["GET", "POST"])])
    http_server.serve_in_thread(app, listener)


async def _complete(episode: Episode, request: Request) -> Response:
    try:
        body = await _read_body(request)
        completion, texts = await asyncio.wrap_future(episode._ask(body))
        *chunks, whole = episode._take(body, completion, texts)
    except PromptTooLongError as error:
        return _refusal(400, str(error), "context_length_exceeded")
    except (ValueError, RecursionError, RefusedError, TercetError) as error:
        return _refusal(400, str(error))
    except ConnectionError as error:
        return _refusal(503, str(error))
    if not chunks:
        return _response(whole)
    events = [openai.event(chunk) for chunk in (*chunks, openai.END_OF_STREAM)]
    return _response("".join(events), content_type="text/event-stream")


async def _read_body(request: Request) -> dict[str, Any]:
    length = int(request.headers.get("content-length", 0))
    if not 0 < length <= BODY.size or "transfer-encoding" in request.headers:
        raise ValueError(f"the body needs a length, of up to {BODY.size:,} bytes")
    try:
        text = await request.body()
    except ClientDisconnect:
        raise ValueError("the body was cut off") from None
    body = await without_blocking(lambda: read_json(text), len(text))
    if not isinstance(body, dict):
        raise ValueError("the body should be a JSON object")
    return body


def _refusal(status: int, message: str, code: str | None = None) -> Response:
    return _response(json.dumps(openai.error_body(status, message, code)), status)


def _response(text: str, status: int = 200, content_type: str = "application/json") -> Response:
    return Response(text, status, {"content-type": content_type, "x-should-retry": "false"})
