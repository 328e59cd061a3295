"""gRPC servers and channels, set up the same way in every service."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import grpc
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tercet.errors import LocalError, ReplacedError
from tercet.net import security
from tercet.net.rpc_limits import MAX_MESSAGE_BYTES as MAX_MESSAGE_BYTES
from tercet.net.rpc_limits import RequestLimits
from tercet.net.rpc_tokens import BlockingBearer, Guard, StreamBearer, UnaryBearer

log = logging.getLogger(__name__)

CALL_TIMEOUT_S = 30
RECONNECT_TIMEOUT_S = 300
MAX_DETAIL_CHARS = 1000  # of an error's message, which may quote a request, and has to fit in gRPC's headers
_RETRY_PAUSE_S = 0.1

_OPTIONS = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]
_CHANNEL_OPTIONS = [
    *_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    # The default back-off grows to two minutes, long after a restarted peer is up.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # A long call has no deadline of its own, so pings find a peer that has frozen.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_SERVER_OPTIONS = [*_OPTIONS, ("grpc.so_reuseport", 0), ("grpc.http2.min_ping_interval_without_data_ms", 5000)]
TRANSIENT = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)

Response = TypeVar("Response")
Servicer = tuple[Callable[[Any, Any], None], object]  # a generated `add_..._to_server` function, and what it adds
Context = grpc.aio.ServicerContext[Any, Any]


class BufferGoneError(LocalError):
    """The buffer has not answered for minutes."""


class RefusedError(Exception):
    """A caller's request that cannot be granted, with the status to answer it with."""

    def __init__(self, code: grpc.StatusCode, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.code, self.param = code, param


def channel(address: str) -> grpc.aio.Channel:
    """An asyncio channel, with the token and TLS that the environment gives."""
    token = security.token()
    bearers: Any = [UnaryBearer(token), StreamBearer(token)] if token else None
    if tls := _client_tls():
        return grpc.aio.secure_channel(address, tls, _CHANNEL_OPTIONS, interceptors=bearers)
    return grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS, interceptors=bearers)


def blocking_channel(address: str) -> grpc.Channel:
    """A channel for threads, with the token and TLS that the environment gives."""
    if tls := _client_tls():
        opened = grpc.secure_channel(address, tls, _CHANNEL_OPTIONS)
    else:
        opened = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
    token = security.token()
    return grpc.intercept_channel(opened, BlockingBearer(token)) if token else opened


def _client_tls() -> grpc.ChannelCredentials | None:
    trusted = security.read_file(security.TLS_CA) or security.read_file(security.TLS_CERT)
    return grpc.ssl_channel_credentials(trusted) if trusted else None


def server_tls() -> grpc.ServerCredentials | None:
    """A service's credentials, or None without TLS. Raises if the environment has only some of what TLS needs."""
    certificate, key = security.read_file(security.TLS_CERT), security.read_file(security.TLS_KEY)
    if certificate is None and key is None and not _client_tls():
        return None
    if certificate is None or key is None:
        raise LocalError(f"With TLS, a service needs both {security.TLS_CERT} and {security.TLS_KEY}.")
    security.check_certificate(os.environ[security.TLS_CERT], os.environ[security.TLS_KEY])
    return grpc.ssl_server_credentials([(key, certificate)])


@asynccontextmanager
async def serving(
    address: str, *servicers: Servicer, healthy: bool = True
) -> AsyncIterator[Callable[[bool], Awaitable[None]]]:
    """Serve the servicers, with health and reflection, inside the block.

    Yields a function that sets what the health service answers.
    """
    token = security.token()
    guards = [Guard(token)] if token else []
    server = grpc.aio.server(options=_SERVER_OPTIONS, interceptors=[*guards, RequestLimits()])
    names = []
    for add, servicer in servicers:
        add(servicer, server)
        service = add.__name__.removeprefix("add_").removesuffix("Servicer_to_server")
        names.append(f"tercet.v1.{service}")
    checks: Any = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)

    async def set_health(ready: bool) -> None:
        for name in ("", *names):
            await checks.set(name, "SERVING" if ready else "NOT_SERVING")

    await set_health(healthy)
    reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    tls = server_tls()
    try:
        if tls:
            server.add_secure_port(address, tls)
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise LocalError(f"Cannot listen on {address}: the address is in use, or is not this machine's.") from None
    await server.start()
    log.info("Listening on %s", address)
    try:
        yield set_health
    finally:
        await server.stop(grace=None)


def as_json(message: Message) -> dict[str, Any]:
    """A message as JSON values, under its proto's field names and with its defaults."""
    return MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)


def is_serving(address: str, timeout_s: float) -> bool:
    """Whether a service at this address says that it is healthy."""
    with blocking_channel(address) as connection:
        return answers(connection, timeout_s)


def answers(connection: grpc.Channel, timeout_s: float) -> bool:
    """Whether the service at the other end says that it is healthy."""
    stub: Any = health_pb2_grpc.HealthStub(connection)
    try:
        answer = stub.Check(health_pb2.HealthCheckRequest(), timeout=timeout_s)
    except grpc.RpcError:
        return False
    return bool(answer.status == health_pb2.HealthCheckResponse.SERVING)


async def call_buffer(method: Callable[..., Awaitable[Response]], request: Any) -> Response:
    """Make a call that is safe to repeat, riding out a restart of the buffer."""
    deadline = time.monotonic() + RECONNECT_TIMEOUT_S
    while True:
        try:
            return await method(request, timeout=CALL_TIMEOUT_S, wait_for_ready=True)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.ABORTED:
                raise ReplacedError(f"A newer trainer has taken over this run: {error.details()}.") from None
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                raise LocalError(f"The buffer refused this service: {error.details()}") from None
            if error.code() not in TRANSIENT:
                raise
            if time.monotonic() > deadline:
                raise BufferGoneError(f"Waited {RECONNECT_TIMEOUT_S} s for the buffer: {error.details()}") from None
            log.info("Waiting for the buffer: %s", error.details())
            await asyncio.sleep(_RETRY_PAUSE_S)
