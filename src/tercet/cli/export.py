"""`tercet export`: any kept checkpoint or version as a Hugging Face folder."""

import subprocess
import sys
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from tercet.config import Config, load_saved_config
from tercet.errors import TercetError
from tercet.net.service import lasting_cause
from tercet.records.experience import Batch
from tercet.v1.common_pb2 import Snapshot
from tercet.weights.roads import VersionGoneError, Versions
from tercet_buffer.db.store import Store
from tercet_buffer.run import retention, snapshots
from tercet_buffer.tables import stored


def run_config(run_dir: Path, overrides: Sequence[str] = ()) -> Config:
    if not isinstance(config := load_saved_config(run_dir, overrides), Config):
        raise TercetError(f"{run_dir} belongs to a buffer without a run, so nothing was trained.")
    return config


def find_snapshot(config: Config, step: int | None) -> Snapshot:
    """The weights of a step, or the newest if it is None. A checkpoint goes before a version, which may be rounded.

    The newest version counts even if it is gone, since replay can rebuild it.
    """
    with closing(Store(config)) as store, store.reading() as db:
        published, checkpoints = snapshots.versions(db), snapshots.checkpoints(db)
    newest, versions = max((version.step for version in published), default=0), Versions(config)
    kept = {
        version.step: version
        for version in published
        if version.folder and (version.step == newest or versions.is_here(version))
    }
    kept |= {checkpoint.step: checkpoint for checkpoint in checkpoints if versions.is_here(checkpoint)}
    if not kept:
        raise TercetError(f"{config.run_dir} has no weights yet.")
    if step is not None and step not in kept:
        raise TercetError(
            f"{config.run_dir} keeps the steps {', '.join(map(str, sorted(kept)))}, not {step}. See `checkpoint.keep`."
        )
    return kept[max(kept) if step is None else step]


def export_run(run_dir: Path, out: Path, step: int | None, *, merge: bool, dtype: str) -> None:
    config = run_config(run_dir)
    find_snapshot(config, step)  # a mistake is reported before the slow imports
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise TercetError(f"{out} already exists. Nothing was written.")
    import torch

    from tercet_trainer.replay import export_by_replay
    from tercet_trainer.state.export import Target, export_snapshot

    snapshot = find_snapshot(config, step)  # again, since a live run has moved on meanwhile
    target = Target(out.absolute(), merge, getattr(torch, dtype))
    try:
        try:
            export_snapshot(config, snapshot, target)
        except VersionGoneError as error:
            print(f"{error}. Step {snapshot.step} is being rebuilt by replay.", file=sys.stderr)
            with closing(Store(config)) as store:
                with store.reading() as db:
                    checkpoints = snapshots.checkpoints(db)
                    forgotten = retention.forgotten_batches(db, config.buffer.retention)
                export_by_replay(config, snapshot.step, checkpoints, forgotten, partial(_read_batch, store), target)
    except OSError as error:
        raise TercetError(lasting_cause(error) or f"{out} cannot be written: {error.strerror}.") from None
    print(f"Wrote the {'adapter' if config.model.lora and not merge else 'model'} of step {snapshot.step} to {out}")


def export_in_a_process(run_dir: Path, out: Path, *options: str) -> int:
    """Run `tercet export`, so that the caller stays without torch. Returns the step that it wrote."""
    command = [sys.executable, "-P", "-m", "tercet", "export", *options, "--", str(run_dir), str(out)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise TercetError(done.stderr.rpartition("error: ")[2].strip())
    return int(done.stdout.partition(" of step ")[2].split()[0])


def _read_batch(store: Store, number: int) -> Batch:
    with store.reading() as db:
        if (hyperparameters := stored.batch_hyperparameters(db, stored.TRAINER, number)) is None:
            raise TercetError(f"Batch {number} is no longer in the ledger. Try again.")
        groups = [stored.load_group(db, serial) for serial, _ in stored.batch_members(db, stored.TRAINER, number)]
    return Batch(number, groups, hyperparameters)
