"""The token and the TLS files. They come from the environment, so that no run folder or command line shows them."""

import hmac
import ipaddress
import os
import re
import ssl
from pathlib import Path

from tercet.errors import LocalError

TOKEN, TOKEN_FILE = "TERCET_TOKEN", "TERCET_TOKEN_FILE"
TLS_CERT, TLS_KEY, TLS_CA = "TERCET_TLS_CERT", "TERCET_TLS_KEY", "TERCET_TLS_CA"


def token() -> str | None:
    """The token that services and clients share, or None if the environment gives none."""
    value = os.environ.get(TOKEN)
    if not value:
        saved = read_file(TOKEN_FILE) or b""
        value = saved.decode(errors="replace")
    value = value.strip()
    if value and not re.fullmatch(r"[\x21-\x7e]{1,1000}", value):
        raise LocalError(f"{TOKEN} should be up to 1,000 ASCII letters, digits and punctuation marks, with no spaces.")
    return value or None


def read_file(variable: str) -> bytes | None:
    """The content of the file that an environment variable names, or None if that is not set."""
    path = os.environ.get(variable)
    if not path:
        return None
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise LocalError(f"{variable}: {path} cannot be read: {error.strerror}.") from None


def is_authorized(header: str | bytes | None, expected: str) -> bool:
    """Whether an `Authorization` header bears the expected token."""
    if header is None:
        return False
    if isinstance(header, str):
        header = header.encode()
    scheme, _, given = header.partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), expected.encode())


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def check_listening(host: str) -> None:
    """Raise if a server on this host would let other machines in without a token."""
    if not is_loopback(host) and not token():
        raise LocalError(
            f"Listening on {host} lets other machines in, so it needs a token. "
            f"Set {TOKEN} to a long random text, for every service and client, or listen on 127.0.0.1."
        )


def check_certificate(certificate: str | Path, key: str | Path) -> None:
    """Raise unless a server can use these two files for TLS."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise LocalError(
            f"{certificate} and {key} should be a PEM certificate and its key, with no password: {error.strerror}."
        ) from None
