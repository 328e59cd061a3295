"""Serve mode over HTTP."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import AbstractContextManager, aclosing, nullcontext
from urllib.parse import urlsplit

import grpc
import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tercet.config.serve import ServeConfig
from tercet.net import rpc, security
from tercet.net.service import listen, until_first_ends
from tercet.v1.episodes_pb2 import FeedbackRequest
from tercet_explorer.serve import prometheus, requests
from tercet_explorer.serve.endpoint import Endpoint
from tercet_explorer.serve.responses import Json

log = logging.getLogger(__name__)

# Each refusal's HTTP status and OpenAI's `code` for it.
_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: (400, "invalid_value"),
    grpc.StatusCode.OUT_OF_RANGE: (400, "context_length_exceeded"),
    grpc.StatusCode.NOT_FOUND: (404, "not_found"),
    grpc.StatusCode.ALREADY_EXISTS: (409, "conflict"),
    grpc.StatusCode.FAILED_PRECONDITION: (409, "conflict"),
    grpc.StatusCode.RESOURCE_EXHAUSTED: (429, "rate_limit_exceeded"),
    grpc.StatusCode.UNAVAILABLE: (503, "unavailable"),
}
# Longer than clients keep an idle connection, so that it is never closed under a request that is just leaving.
_KEEP_ALIVE_S = 620
_STALLED_READER_S = 300


class Routes:
    def __init__(self, config: ServeConfig, endpoint: Endpoint) -> None:
        self._config, self._endpoint, self._started = config, endpoint, int(time.time())

    def app(self) -> Starlette:
        """Every route is there with and without /v1, so that an OpenAI client can reach all of them."""
        routes = [
            Route(prefix + path, handler, methods=[method])
            for prefix in ("/v1", "")
            for method, path, handler in (
                ("POST", "/chat/completions", self._chat),
                ("POST", "/completions", self._text),
                ("POST", "/feedback", self._feedback),
                ("POST", "/commit", self._commit),
                ("GET", "/metrics", self._metrics),
                ("GET", "/health", self._health),
                ("GET", "/models", self._models),
                ("GET", "/models/{name:path}", self._models),
            )
        ]
        handlers = dict.fromkeys((rpc.RefusedError, HTTPException, ClientDisconnect, Exception), _on_error)
        return Starlette(routes=routes, middleware=[Middleware(_Guard)], exception_handlers=handlers)

    async def _chat(self, request: Request) -> Response:
        asked = requests.parse(requests.ChatRequest, await self._body(request))
        return _Completion(self._endpoint.complete(asked), stream=asked.stream)

    async def _text(self, request: Request) -> Response:
        asked = requests.parse(requests.TextRequest, await self._body(request))
        return _Completion(self._endpoint.complete(asked), stream=asked.stream)

    async def _feedback(self, request: Request) -> Response:
        asked = requests.parse(requests.Feedback, await self._body(request))
        return JSONResponse(rpc.as_json(await self._endpoint.feedback(FeedbackRequest(**asked.model_dump()))))

    async def _commit(self, request: Request) -> Response:
        asked = requests.parse(requests.Commit, await self._body(request) or b"{}")
        return JSONResponse(rpc.as_json(await self._endpoint.commit(asked.commit_id)))

    async def _metrics(self, request: Request) -> Response:
        metrics, accepted = await self._endpoint.metrics(), request.headers.get("accept", "")
        wants_text = ("text/plain" in accepted or "openmetrics" in accepted) and "application/json" not in accepted
        if wants_text or request.query_params.get("format") == "prometheus":
            return Response(prometheus.as_text(metrics), media_type=prometheus.MEDIA_TYPE)
        return JSONResponse(metrics)

    async def _health(self, request: Request) -> Response:
        if problem := await self._endpoint.why_not_ready():
            raise rpc.RefusedError(grpc.StatusCode.UNAVAILABLE, problem)
        return JSONResponse({"status": "ok"})

    async def _models(self, request: Request) -> Response:
        model = {"id": self._endpoint.model, "object": "model", "created": self._started, "owned_by": "tercet"}
        return JSONResponse(model if request.path_params else {"object": "list", "data": [model]})

    async def _body(self, request: Request) -> bytes:
        limit, body = self._config.max_body_bytes, bytearray()
        too_large = HTTPException(413, f"The body is over {limit:,} bytes (`serve.max_body_bytes`).")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
        return bytes(body)


class _Completion(Response):
    """Sends nothing until the first result, so that a refusal keeps its status. Stops if the client leaves."""

    def __init__(self, results: AsyncGenerator[Json, None], *, stream: bool) -> None:
        self._results, self._stream = results, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            async with aclosing(self._results):
                first = await anext(self._results)
                await (self._send_events(first, send) if self._stream else JSONResponse(first)(scope, receive, send))

        async def until_disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await until_first_ends(respond(), until_disconnected())

    async def _send_events(self, first: Json, send: Send) -> None:
        async def event(data: str, *, last: bool = False) -> None:
            async with asyncio.timeout(_STALLED_READER_S):
                await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": not last})

        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await event(json.dumps(first))
        try:
            async for chunk in self._results:
                await event(json.dumps(chunk))
        except rpc.RefusedError as error:
            await event(bytes(_refusal(error).body).decode())
        await event("[DONE]", last=True)


class _Guard:
    def __init__(self, app: ASGIApp) -> None:
        self._app, self._token = app, security.token()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._objection(scope["path"], Headers(scope=scope)) or self._app)(scope, receive, send)

    def _objection(self, path: str, headers: Headers) -> Response | None:
        if self._token:
            if path in ("/health", "/v1/health") or security.is_authorized(headers.get("authorization"), self._token):
                return None
            return _error(401, "invalid_api_key", f"The API key should be this server's {security.TOKEN}.")
        # Any web page can make its visitor's browser post to loopback.
        if "origin" in headers and not security.is_loopback(_host_of(headers["origin"])):
            return _error(403, "forbidden", "Requests from other sites' pages need a token.")
        return None


def _host_of(origin: str) -> str:
    try:
        return urlsplit(origin).hostname or ""
    except ValueError:
        return ""


def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, rpc.RefusedError):
        return _refusal(error)
    if isinstance(error, HTTPException):
        about = (
            error.detail if error.status_code == 413 else f"{error.detail}: {request.method} {request.url.path:.200}"
        )
        return _error(error.status_code, None, about, headers=error.headers)
    if isinstance(error, ClientDisconnect):
        return _error(400, None, "The body was cut off.")
    return _error(500, None, "The server failed. The cause is in the explorer's log.")


def _refusal(error: rpc.RefusedError) -> Response:
    status, code = _STATUSES.get(error.code, (500, None))
    # OpenAI's clients would otherwise send a conflict again.
    headers = {"retry-after": "1"} if status in (429, 503) else {"x-should-retry": "false"}
    return _error(status, code, str(error), error.param, headers)


def _error(
    status: int, code: str | None, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return JSONResponse({"error": {"message": message, "type": kind, "param": param, "code": code}}, status, headers)


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # a service stops by exiting at once


async def serve_http(config: ServeConfig, endpoint: Endpoint) -> None:
    security.check_listening(config.host)
    if config.tls_cert and config.tls_key:
        security.check_certificate(config.tls_cert, config.tls_key)
    listener = listen(config.host, config.port)
    # Each client that leaves in mid-stream would otherwise be a warning.
    logging.getLogger("asyncio").addFilter(lambda record: "socket.send()" not in record.getMessage())
    settings = uvicorn.Config(
        Routes(config, endpoint).app(),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        ssl_certfile=config.tls_cert,
        ssl_keyfile=config.tls_key,
    )
    log.info("Serving HTTP on %s, port %d", *listener.getsockname()[:2])
    await _Server(settings).serve([listener])
