"""What the trainer writes to the run folder: versions, checkpoints and `final/`."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from tercet import folders
from tercet.chat import Chat
from tercet.errors import TercetError
from tercet.v1.common_pb2 import Snapshot
from tercet_trainer.policy import Policy

log = logging.getLogger(__name__)

warnings.filterwarnings("ignore", message="torch.distributed is disabled")


class Snapshots:
    def __init__(self, run_dir: Path, epoch: int, policy: Policy, chat: Chat) -> None:
        self._run_dir, self._epoch, self._policy, self._chat = run_dir, epoch, policy, chat

    def publish(self, version: int) -> str:
        if version == 0:
            with folders.writing(self._run_dir / folders.TOKENIZER) as folder:
                self._chat.tokenizer.save_pretrained(folder)
        name = folders.snapshot_name(folders.VERSIONS, version, self._epoch)
        with folders.writing(self._run_dir / name) as folder:
            self._policy.published.save_pretrained(folder)
        return name

    def stage_final(self, step: int) -> Path:
        """Among this epoch's versions, where a successor's pruning removes it before it can become `final/`."""
        staged = self._run_dir / f"{folders.snapshot_name(folders.VERSIONS, step, self._epoch)}.final"
        with folders.writing(staged) as folder:
            self._policy.published.save_pretrained(folder)
            self._chat.tokenizer.save_pretrained(folder)
        return staged

    def checkpoint(self, step: int) -> Snapshot:
        name = folders.snapshot_name(folders.CHECKPOINTS, step, self._epoch)
        with folders.writing(self._run_dir / name) as folder:
            try:
                dcp.save(self._state(step), checkpoint_id=folder, no_dist=True)  # type: ignore[attr-defined]
            except dcp.CheckpointException as error:  # type: ignore[attr-defined]
                raise _cause(error.failures[0][0]) from None
        return Snapshot(step=step, folder=name)

    def restore(self, checkpoints: Sequence[Snapshot]) -> int:
        """Load the newest checkpoint that is whole, and return its step; 0 if the run has none yet."""
        for checkpoint in checkpoints:
            folder = self._run_dir / checkpoint.folder
            try:
                folders.verify(folder)
            except folders.DamagedError as error:
                if checkpoint == checkpoints[-1]:
                    raise TercetError(f"{error}. No earlier checkpoint is kept, so the run cannot resume.") from None
                log.warning("%s. Resuming from the checkpoint before it.", error)
                continue
            state = self._state(step=0)
            dcp.load(state, checkpoint_id=folder, no_dist=True)  # type: ignore[attr-defined]
            self._policy.optimizer.refresh_model()
            torch.set_rng_state(state["random"])
            return int(state["step"])
        return 0

    def prune(self, keep: Sequence[str]) -> None:
        folders.prune(self._run_dir, keep, self._epoch)

    def _state(self, step: int) -> dict[str, Tensor]:
        # The step is the whole of the schedule's state: each batch brings its own settings.
        return self._policy.optimizer.state() | {"step": torch.tensor(step), "random": torch.get_rng_state()}


def _cause(error: BaseException) -> BaseException:
    """torch.save hides a full disk behind a complaint about file positions."""
    return error.__context__ if isinstance(error.__context__, OSError) else error
