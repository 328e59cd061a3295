"""Serve mode over HTTP."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing

import grpc
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tercet.config.serve import ServeConfig
from tercet.net import browsers, http_server, rpc, security
from tercet.net.service import listen, until_first_ends
from tercet.v1.episodes_pb2 import FeedbackRequest
from tercet_explorer.apis import feedback, openai
from tercet_explorer.apis.bodies import Json, parse, without_blocking
from tercet_explorer.serve import prometheus
from tercet_explorer.serve.endpoint import Endpoint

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
_STALLED_READER_S = 300
_SUCCESS = {"status": "success"}  # which Trinity-RFT's client looks for


class Routes:
    """Each of the endpoint's operations, at its path."""

    def __init__(self, config: ServeConfig, endpoint: Endpoint) -> None:
        self._config, self._endpoint, self._started = config, endpoint, int(time.time())

    def app(self) -> Starlette:
        """An app with every route both with and without /v1, so that an OpenAI client can reach all of them."""
        routes = []
        for prefix in ("/v1", ""):
            routes += [
                Route(f"{prefix}/chat/completions", self._chat, methods=["POST"]),
                Route(f"{prefix}/completions", self._text, methods=["POST"]),
                Route(f"{prefix}/feedback", self._feedback, methods=["POST"]),
                Route(f"{prefix}/commit", self._commit, methods=["POST"]),
                Route(f"{prefix}/metrics", self._metrics),
                Route(f"{prefix}/health", self._health),
                Route(f"{prefix}/models", self._models),
                Route(f"{prefix}/models/{{name:path}}", self._models),
            ]
        handlers = dict.fromkeys((rpc.RefusedError, HTTPException, ClientDisconnect, Exception), _on_error)
        return Starlette(routes=routes, middleware=[Middleware(_AccessCheck)], exception_handlers=handlers)

    async def _chat(self, request: Request) -> Response:
        return await self._complete(openai.parse_chat, await self._body(request))

    async def _text(self, request: Request) -> Response:
        return await self._complete(openai.parse_text, await self._body(request))

    async def _complete(
        self, read: Callable[[bytes], openai.ChatRequest | openai.TextRequest], body: bytes
    ) -> Response:
        exchange = await without_blocking(lambda: openai.Exchange(read(body), self._endpoint.model), len(body))
        results = self._endpoint.complete(exchange.query)
        return _CompletionResponse(exchange.bodies(results), stream=exchange.query.stream)

    async def _feedback(self, request: Request) -> Response:
        given = parse(feedback.Feedback, await self._body(request), feedback.LIMITS)
        response = await self._endpoint.feedback(FeedbackRequest(**given.model_dump()))
        return JSONResponse(_SUCCESS | rpc.as_json(response))

    async def _commit(self, request: Request) -> Response:
        commit = parse(feedback.Commit, await self._body(request) or b"{}", feedback.LIMITS)
        response = await self._endpoint.commit(commit.commit_id)
        return JSONResponse(_SUCCESS | rpc.as_json(response))

    async def _metrics(self, request: Request) -> Response:
        metrics = await self._endpoint.metrics()
        accepted = request.headers.get("accept", "")
        wants_text = ("text/plain" in accepted or "openmetrics" in accepted) and "application/json" not in accepted
        if wants_text or request.query_params.get("format") == "prometheus":
            return Response(prometheus.as_text(metrics), media_type=prometheus.MEDIA_TYPE)
        return JSONResponse(metrics)

    async def _health(self, request: Request) -> Response:
        if problem := await self._endpoint.why_not_ready():
            raise rpc.RefusedError(grpc.StatusCode.UNAVAILABLE, problem)
        return JSONResponse({"status": "ok"})

    async def _models(self, request: Request) -> Response:
        model = openai.model_body(self._endpoint.model, self._started)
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


class _CompletionResponse(Response):
    """Sends one body, or a stream of them, and stops the sampling if the client leaves.

    It sends nothing until the first body is there, so that a refusal keeps its status.
    """

    def __init__(self, bodies: AsyncGenerator[Json, None], *, stream: bool) -> None:
        self._bodies, self._stream = bodies, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            async with aclosing(self._bodies):
                first = await anext(self._bodies)
                if self._stream:
                    await self._send_events(first, send)
                else:
                    await JSONResponse(first)(scope, receive, send)

        async def until_disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await until_first_ends(respond(), until_disconnected())

    async def _send_events(self, first: Json, send: Send) -> None:
        async def send_event(data: str, *, last: bool = False) -> None:
            async with asyncio.timeout(_STALLED_READER_S):
                await send({"type": "http.response.body", "body": openai.event(data).encode(), "more_body": not last})

        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send_event(json.dumps(first))
        try:
            async for chunk in self._bodies:
                await send_event(json.dumps(chunk))
        except rpc.RefusedError as error:
            await send_event(bytes(_refusal(error).body).decode())
        await send_event(openai.END_OF_STREAM, last=True)


class _AccessCheck:
    """Middleware that asks for the token if there is one, and else keeps other sites' pages out."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._token = app, security.token()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        objection = self._objection(scope["method"], scope["path"], Headers(scope=scope))
        if objection:
            await objection(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _objection(self, method: str, path: str, headers: Headers) -> Response | None:
        if path in ("/health", "/v1/health"):  # whatever name a load balancer calls it by
            return None
        if self._token:
            if security.is_authorized(headers.get("authorization"), self._token):
                return None
            return _error(401, "invalid_api_key", f"The API key should be this server's {security.TOKEN}.")
        if problem := browsers.objection(method, headers):
            return _error(403, "forbidden", f"{problem} A server with a {security.TOKEN} allows this.")
        return None


def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, rpc.RefusedError):
        return _refusal(error)
    if isinstance(error, HTTPException):
        message = error.detail
        if error.status_code != 413:  # Starlette's own, such as "Not Found", do not say what was asked for
            message += f": {request.method} {request.url.path:.200}"
        return _error(error.status_code, None, message, headers=error.headers)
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
    return JSONResponse(openai.error_body(status, message, code, param), status, headers)


async def serve_http(config: ServeConfig, endpoint: Endpoint) -> None:
    """Serve the endpoint at `serve.host` and `serve.port`, until cancelled."""
    security.check_listening(config.host)
    if config.tls_cert and config.tls_key:
        security.check_certificate(config.tls_cert, config.tls_key)
    listener = listen(config.host, config.port)
    # Each client that leaves in mid-stream would otherwise be a warning.
    logging.getLogger("asyncio").addFilter(lambda record: "socket.send()" not in record.getMessage())
    log.info("Serving HTTP on %s, port %d", *listener.getsockname()[:2])
    await http_server.serve(Routes(config, endpoint).app(), listener, config.tls_cert, config.tls_key)
