"""Every HTTP server in Tercet is a Starlette app that uvicorn runs, on a socket that is already listening."""

import asyncio
import socket
import threading
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp

# Longer than clients keep an idle connection, so that it is never closed under a request that is just leaving.
_KEEP_ALIVE_S = 620


async def serve(
    app: ASGIApp, listener: socket.socket, tls_cert: Path | None = None, tls_key: Path | None = None
) -> None:
    """Serve on the running event loop, until cancelled."""
    settings = _settings(app, ssl_certfile=tls_cert, ssl_keyfile=tls_key)
    await _ServerWithoutSignals(settings).serve([listener])


def serve_in_thread(app: ASGIApp, listener: socket.socket) -> None:
    """Serve until the process exits, on a thread with an event loop of its own. Returns at once.

    A connection carries one request. Idle ones would use up file descriptors, and a fork would keep them open.
    """
    server = _ServerWithoutSignals(_settings(app, headers=[("connection", "close")]))
    threading.Thread(target=asyncio.run, args=[server.serve([listener])], name="http", daemon=True).start()


def serve_until_interrupted(app: ASGIApp, listener: socket.socket) -> None:
    """Serve on the main thread, and return after Ctrl-C."""
    with suppress(KeyboardInterrupt):
        uvicorn.Server(_settings(app)).run([listener])


def _settings(app: ASGIApp, **options: Any) -> uvicorn.Config:
    settings = uvicorn.Config(
        app,
        http="h11",  # it limits the size of the headers, which httptools does not
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        **options,
    )
    settings.load()  # its imports must not be under way on another thread when the caller forks
    return settings


class _ServerWithoutSignals(uvicorn.Server):
    """Leaves signals to its process, since a service stops by exiting at once."""

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()
