"""A service's own Prometheus endpoint. It has the process's memory and CPU, and whatever the service registers."""

import socket

from tercet.errors import LocalError
from tercet.net import browsers, security


def serve(address: str) -> None:
    """Answer scrapes of any path at HOST:PORT, until the process exits. They need the token if there is one."""
    # Imported here, so that a service that is not scraped starts sooner.
    from prometheus_client import make_asgi_app
    from starlette.datastructures import Headers
    from starlette.responses import Response
    from starlette.types import Receive, Scope, Send

    from tercet.net import http_server

    host, _, port = address.rpartition(":")
    security.check_listening(host)
    metrics, token = make_asgi_app(), security.token()

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if token and not security.is_authorized(headers.get("authorization"), token):
            await Response(status_code=401, headers={"WWW-Authenticate": "Bearer"})(scope, receive, send)
        elif not token and (objection := browsers.objection(scope["method"], headers)):
            await Response(objection, 403, media_type="text/plain")(scope, receive, send)
        else:
            await metrics(scope, receive, send)

    try:
        listener = socket.create_server((host, int(port)))
    except (OSError, ValueError, OverflowError) as error:
        raise LocalError(f"Cannot serve metrics on {address}: {error}.") from None
    http_server.serve_in_thread(app, listener)
