"""Where serve mode's endpoint listens."""

from contextlib import suppress

from tercet.config import Config, load_saved_config
from tercet.errors import TercetError
from tercet.launch import machine
from tercet.net import security
from tercet.net.service import listen

_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def with_port(config: Config) -> Config:
    """Give the config the endpoint's port, and refuse now what the explorer would refuse later."""
    serve = config.serve
    security.check_listening(serve.host)
    if serve.tls_cert and serve.tls_key:
        security.check_certificate(serve.tls_cert, serve.tls_key)
    port = serve.port or _earlier_port(config) or next(machine.free_ports())
    listen(serve.host, port).close()
    return config.model_copy(update={"serve": serve.model_copy(update={"port": port})})


def base_url(config: Config) -> str:
    """The URL by which a client on this host reaches the endpoint."""
    host = config.serve.host.strip("[]")
    host = _LOOPBACK_FOR.get(host, host)
    if ":" in host:
        host = f"[{host}]"
    scheme = "https" if config.serve.tls_cert else "http"
    return f"{scheme}://{host}:{config.serve.port}"


def _earlier_port(config: Config) -> int | None:
    """The port that this run had last time, if it is still free: its clients know that one."""
    with suppress(TercetError):
        saved = load_saved_config(config.run_dir)
        if isinstance(saved, Config) and saved.serve.port:
            listen(config.serve.host, saved.serve.port).close()
            return saved.serve.port
    return None
