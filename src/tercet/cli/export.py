"""`tercet export`: any kept checkpoint as a Hugging Face folder."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from tercet.config import Config, load_saved_config
from tercet.errors import TercetError
from tercet.service import lasting_cause
from tercet.v1.common_pb2 import Snapshot
from tercet_buffer import snapshots
from tercet_buffer.store import Store


def run_config(run_dir: Path, overrides: Sequence[str] = ()) -> Config:
    if not isinstance(config := load_saved_config(run_dir, overrides), Config):
        raise TercetError(f"{run_dir} belongs to a buffer without a run, so nothing was trained.")
    return config


def find_snapshot(config: Config, step: int | None) -> Snapshot:
    """A checkpoint rather than a version, whose weights may have been rounded. The newest, if `step` is None."""
    with closing(Store(config)) as store, store.reading() as db:
        recorded = [*snapshots.versions(db), *snapshots.checkpoints(db)]
    kept = {each.step: each for each in recorded if each.folder and (config.run_dir / each.folder).is_dir()}
    if not kept:
        raise TercetError(f"{config.run_dir} has no weights yet.")
    if step is not None and step not in kept:
        raise TercetError(
            f"{config.run_dir} keeps the steps {', '.join(map(str, sorted(kept)))}, not {step}. See `checkpoint.keep`."
        )
    return kept[max(kept) if step is None else step]


def export_run(run_dir: Path, out: Path, step: int | None, *, merge: bool, dtype: str) -> None:
    config = run_config(run_dir)
    snapshot = find_snapshot(config, step)
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise TercetError(f"{out} already exists. Nothing was written.")
    import torch

    from tercet_trainer.export import export

    try:
        export(config, snapshot, out.absolute(), merge=merge, dtype=getattr(torch, dtype))
    except OSError as error:
        raise TercetError(lasting_cause(error) or f"{out} cannot be written: {error.strerror}.") from None
    print(f"Wrote the {'adapter' if config.model.lora and not merge else 'model'} of step {snapshot.step} to {out}")
