"""Keep web pages out of a server that asks for no token. Any page can make its visitor's browser call loopback."""

import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from tercet.net import security

_PRIVATE_DOMAINS = (".localhost", ".internal")  # nobody can register these; Docker's host is host.docker.internal


def objection(method: str, headers: Mapping[str, str]) -> str | None:
    """Why a request may come from another site's page, or None if it does not. `headers` has lower-case names."""
    host, origin = headers.get("host", "localhost"), headers.get("origin")
    # A site can give its own name this machine's address, and its pages may then read the answers.
    if not _is_private(_name_in(f"//{host}")):
        return f"The host name {host!r:.100} could be another site's. Use 127.0.0.1 or localhost."
    if origin is None:
        return None
    if not security.is_loopback(_name_in(origin)):
        return "Requests from other sites' pages are refused."
    # Before a browser sends JSON to another port, it asks for a permission that is never given. It sends text unasked.
    is_json = headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
    is_own_page = origin.partition("://")[2] == host
    if method == "POST" and not (is_json or is_own_page):
        return "Posts from other pages on this machine are refused."
    return None


def _name_in(url: str) -> str:
    """A URL's host name, which is empty if it has none."""
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_private(name: str) -> bool:
    """Whether no public site can have a name: it is an address, one word such as a container's name, or reserved."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return bool(name) and ("." not in name or name.endswith(_PRIVATE_DOMAINS))
    return True
