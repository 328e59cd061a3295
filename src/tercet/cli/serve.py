"""What `tercet serve` does beyond `tercet run`: it picks the endpoint's port, and leaves `final/` when it stops."""

from contextlib import closing, suppress

from tercet import folders, security
from tercet.cli import machine
from tercet.config import Config, load_saved_config
from tercet.errors import TercetError
from tercet.service import listen
from tercet.versions import Versions
from tercet_buffer import snapshots
from tercet_buffer.store import Store


def with_port(config: Config) -> Config:
    """Also refuses now what the explorer would refuse later."""
    serve = config.serve
    security.check_listening(serve.host)
    if serve.tls_cert and serve.tls_key:
        security.check_certificate(serve.tls_cert, serve.tls_key)
    port = serve.port or _earlier_port(config) or next(machine.free_ports())
    listen(serve.host, port).close()
    return config.model_copy(update={"serve": serve.model_copy(update={"port": port})})


def _earlier_port(config: Config) -> int | None:
    with suppress(TercetError):
        if isinstance(saved := load_saved_config(config.run_dir), Config) and saved.serve.port:
            listen(config.serve.host, saved.serve.port).close()
            return saved.serve.port
    return None


def base_url(config: Config) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(given := config.serve.host.strip("[]"), given)
    return (
        f"{'https' if config.serve.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{config.serve.port}"
    )


def leave_final(config: Config) -> None:
    """A server has no last step, so `final/` is the version that it stopped at. Call once the services are dead."""
    if not (config.run_dir / folders.VERSIONS).is_dir():
        return
    with folders.lock(config.run_dir, "run"), closing(Store(config)) as store, store.reading() as db:
        if not (step := snapshots.newest_version(db)) or not (version := snapshots.version(db, step)):
            return
        with folders.writing(config.run_dir / folders.FINAL) as final:
            for source in (Versions(config.run_dir).whole(version), config.run_dir / folders.TOKENIZER):
                folders.copy_files(source, final)
    print(f"Version {step} of the model is in {config.run_dir / folders.FINAL}")
