"""Full checkpoints. Each rank writes its own shards, and any number of ranks can load them."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from tercet import folders
from tercet.errors import TercetError
from tercet.v1.common_pb2 import Snapshot
from tercet_trainer import ranks
from tercet_trainer.policy import Policy

log = logging.getLogger(__name__)

warnings.filterwarnings("ignore", message="torch.distributed is disabled")


def write(policy: Policy, run_dir: Path, step: int, epoch: int) -> Snapshot:
    """On rank 0, as is `restore`."""
    name = folders.snapshot_name(folders.CHECKPOINTS, step, epoch)
    with folders.writing(run_dir / name) as folder:
        ranks.order("save", step, str(folder.relative_to(run_dir)))
        save(policy, step, folder)
    return Snapshot(step=step, folder=name)


def restore(policy: Policy, run_dir: Path, checkpoints: Sequence[Snapshot]) -> int:
    """Load the newest checkpoint that is whole, and return its step; 0 if the run has none yet."""
    for checkpoint in checkpoints:
        try:
            folders.verify(run_dir / checkpoint.folder)
        except folders.DamagedError as error:
            if checkpoint == checkpoints[-1]:
                raise TercetError(f"{error}. No earlier checkpoint is kept, so the run cannot resume.") from None
            log.warning("%s. Resuming from the checkpoint before it.", error)
            continue
        ranks.order("load", checkpoint.folder)
        return load(policy, run_dir / checkpoint.folder)
    return 0


def save(policy: Policy, step: int, folder: Path) -> None:
    """On every rank, as is `load`."""
    import torch.distributed.checkpoint as dcp  # slow, and not needed for the first steps

    if not all(ranks.gather(folder.is_dir())):
        raise TercetError(f"Not every rank of the trainer sees {folder.parent}. They need one shared `run_dir`.")
    try:
        dcp.save(_state(policy, step), checkpoint_id=folder, no_dist=ranks.count() == 1)  # type: ignore[attr-defined]
    except dcp.CheckpointException as failed:  # type: ignore[attr-defined]
        error = next(iter(failed.failures.values()))[0]
        # torch.save hides a full disk behind a complaint about file positions.
        raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def load(policy: Policy, folder: Path) -> int:
    read_into(state := _state(policy, step=0), folder)
    policy.optimizer.refresh_model()
    torch.set_rng_state(state["random"])
    return int(state["step"])


def read_into(tensors: dict[str, Tensor], folder: Path) -> None:
    import torch.distributed.checkpoint as dcp

    dcp.load(tensors, checkpoint_id=folder, no_dist=True)  # type: ignore[attr-defined]


def _state(policy: Policy, step: int) -> dict[str, Tensor]:
    # The step is the whole of the schedule's state: each batch brings its own settings.
    return policy.optimizer.state() | {"step": torch.tensor(step), "random": torch.get_rng_state()}
