"""A service's own Prometheus endpoint. It has the process's memory and CPU, and whatever the service registers."""

import threading
from collections.abc import Iterable
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

from prometheus_client import make_wsgi_app

from tercet.errors import LocalError
from tercet.net import security


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: Any) -> None:
        """Not every scrape belongs in the log."""


def serve(address: str) -> None:
    host, _, port = address.rpartition(":")
    security.check_listening(host)
    metrics, token = make_wsgi_app(), security.token()

    def app(request: dict[str, Any], respond: Any) -> Iterable[bytes]:
        if token and not security.is_authorized(request.get("HTTP_AUTHORIZATION"), token):
            respond("401 Unauthorized", [("WWW-Authenticate", "Bearer")])
            return []
        body: Iterable[bytes] = metrics(request, respond)
        return body

    try:
        server = make_server(host, int(port), app, _Server, _Handler)
    except (OSError, ValueError, OverflowError) as error:
        raise LocalError(f"Cannot serve metrics on {address}: {error}.") from None
    threading.Thread(target=server.serve_forever, args=[60], daemon=True).start()
