"""What `tercet serve` does beyond `tercet run`: it picks the endpoint's port, and leaves `final/` when it stops."""

import tempfile
from contextlib import closing, suppress
from pathlib import Path

from tercet import run_folder
from tercet.cli.export import export_in_a_process
from tercet.config import Config, load_saved_config
from tercet.errors import TercetError
from tercet.launch import machine
from tercet.net import security
from tercet.net.service import listen
from tercet.weights import folders
from tercet.weights.roads import VersionGoneError, Versions
from tercet_buffer.db.store import Store
from tercet_buffer.run import snapshots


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
    if not (config.run_dir / run_folder.TOKENIZER).is_dir():
        return
    final = config.run_dir / run_folder.FINAL
    with run_folder.lock(config.run_dir, "run"):
        with closing(Store(config)) as store, store.reading() as db:
            step = snapshots.newest_version(db)
            version = snapshots.version(db, step) if step else None
        if not version:
            return
        try:
            with Versions(config).open(version) as weights, folders.writing(final) as folder:
                folders.copy_files(weights, folder)
                folders.copy_files(config.run_dir / run_folder.TOKENIZER, folder)
        except VersionGoneError:
            print(f"Version {step} was lost in a crash. It is being rebuilt by replay.", flush=True)
            with tempfile.TemporaryDirectory(prefix=".final-", dir=config.run_dir) as scratch:
                export_in_a_process(config.run_dir, Path(scratch) / "model", "--step", str(step))
                folders.move(Path(scratch) / "model", final)
    print(f"Version {step} of the model is in {final}")
