"""Who may read the dashboard: requests that name this machine, and bear the token if there is one."""

import base64
import hmac

from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from tercet.net import security

SIGN_IN = f"Sign in with any user name, and the value of {security.TOKEN} as the password."

# Another site's page could otherwise read this one, by giving its own name this address.
_HOSTS = ["127.0.0.1", "localhost", "[::1]"]
# A browser keeps a password for one port. A cookie would also go to other users' servers on loopback.
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="Tercet"'}
_HEADERS = {
    # Even if text were ever taken for markup, it could neither run nor load anything.
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",  # so that an upgrade never leaves old scripts with a new server
}


def guards(token: str | None) -> list[Middleware]:
    async def ask_for_token(request: Request, answer: RequestResponseEndpoint) -> Response:
        if token and not _bears(request.headers.get("authorization", ""), token):
            return PlainTextResponse(SIGN_IN, 401, _CHALLENGE)
        response = await answer(request)
        response.headers.update(_HEADERS)
        return response

    return [Middleware(TrustedHostMiddleware, _HOSTS), Middleware(BaseHTTPMiddleware, ask_for_token)]


def _bears(header: str, token: str) -> bool:
    """Whether an `Authorization` header has the token: as a browser's password, or as other clients send it."""
    scheme, _, credentials = header.partition(" ")
    if scheme.lower() != "basic":
        return security.is_authorized(header, token)
    try:
        _, _, password = base64.b64decode(credentials).partition(b":")
    except ValueError:
        return False
    return hmac.compare_digest(password, token.encode())
