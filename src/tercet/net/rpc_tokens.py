"""The token on gRPC calls. gRPC's own call credentials work only over TLS, and a private network may have none."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from tercet.net import security

_HEALTH = "/grpc.health.v1.Health/"


class Guard(grpc.aio.ServerInterceptor):
    """Refuses every call without the token, apart from health checks."""

    def __init__(self, token: str) -> None:
        self._token = token

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        header = dict(handler_call_details.invocation_metadata or ()).get("authorization")
        if handler_call_details.method.startswith(_HEALTH) or security.is_authorized(header, self._token):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)  # fits any kind of call, and reads none of it


async def _refuse(requests: Any, context: Any) -> Any:
    problem = f"the token is missing or wrong. Set {security.TOKEN}, or send `authorization: Bearer TOKEN`."
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, problem)


class _Bearer:
    """Adds the token to a client's calls."""

    def __init__(self, token: str) -> None:
        self._metadata = grpc.aio.Metadata(("authorization", f"Bearer {token}"))

    def _send(self, continuation: Callable[..., Any], client_call_details: Any, request: Any) -> Any:
        return continuation(client_call_details._replace(metadata=self._metadata), request)

    async def _send_async(self, continuation: Callable[..., Any], client_call_details: Any, request: Any) -> Any:
        return await self._send(continuation, client_call_details, request)


class BlockingBearer(_Bearer, grpc.UnaryUnaryClientInterceptor, grpc.UnaryStreamClientInterceptor):
    intercept_unary_unary = intercept_unary_stream = _Bearer._send


# Two classes, because an asyncio channel uses an interceptor for one kind of call only.
class UnaryBearer(_Bearer, grpc.aio.UnaryUnaryClientInterceptor):
    intercept_unary_unary = _Bearer._send_async


class StreamBearer(_Bearer, grpc.aio.UnaryStreamClientInterceptor):
    intercept_unary_stream = _Bearer._send_async
