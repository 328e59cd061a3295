"""Full checkpoints. Each rank writes its own shards, and any number of ranks can load them."""

import os
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from tercet.errors import TercetError
from tercet.models.memory import free_bytes
from tercet_trainer.parallel import ranks
from tercet_trainer.parallel.sharding import own_shard
from tercet_trainer.policy import Policy

warnings.filterwarnings("ignore", message="torch.distributed is disabled")

State = dict[str, Tensor]

_ROOM_TO_SPARE = 1.5  # times the copy, for the step that runs beside the write


class Writer:
    """Copies a rank's state to the host's memory, and writes that copy, while training goes on.

    Only an update changes the state. So the next gradient is computed beside the copy, and its update waits for it.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._copy: State = {}  # kept, since fresh memory takes several times as long to fill
        self._writing: Future[None] | None = None

    def start(self, policy: Policy, step: int, folder: Path, *, in_background: bool = True) -> Future[None]:
        """Begin a checkpoint. Every rank calls this, and the future is done when all have written their shards.

        Without `in_background`, or without memory for a copy, it returns only then.
        """
        if self._writing:
            self._writing.exception()  # waits, since the copy is in use
        if not all(ranks.gather(folder.is_dir())):
            raise TercetError(f"Not every rank of the trainer sees {folder.parent}. They need one shared `run_dir`.")
        state = _state(policy, step)
        if in_background and self._all_ranks_can_copy(state):
            copying = self._thread.submit(self._copied, state, _stream_beside_training(policy.device))
            policy.optimizer.hold_updates_until(copying)
            self._writing = self._thread.submit(lambda: _write(copying.result(), folder))
        else:
            self._writing = self._thread.submit(_write, state, folder)
            self._writing.exception()  # waits
        return self._writing

    def _all_ranks_can_copy(self, state: State) -> bool:
        can_copy = bool(self._copy) or _has_room_for(state)
        return all(ranks.gather(can_copy))

    @torch.no_grad()
    def _copied(self, state: State, stream: torch.cuda.Stream | None) -> State:
        """Copy the state to the host's memory, and return the copy."""
        if stream:
            torch.cuda.set_stream(stream)  # for this thread alone
        if not self._copy:
            self._copy = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
            return self._copy
        for name, tensor in state.items():
            own_shard(self._copy[name]).copy_(own_shard(tensor))
        return self._copy


def size_of(policy: Policy) -> int:
    """The bytes of a checkpoint, over all ranks."""
    return sum(tensor.numel() * tensor.element_size() for tensor in policy.optimizer.state().values())


def load(policy: Policy, folder: Path) -> int:
    """Restore the weights and the optimiser, and return the checkpoint's step. Every rank calls this."""
    policy.optimizer.wait_for_copy()
    state = _state(policy, step=0)
    read_into(state, folder)
    policy.optimizer.refresh_model()
    torch.set_rng_state(state["random"])
    return int(state["step"])


def read_into(tensors: State, folder: Path) -> None:
    """Overwrite tensors with those of the same names in a checkpoint."""
    import torch.distributed.checkpoint as dcp

    dcp.load(tensors, checkpoint_id=folder, no_dist=True)  # type: ignore[attr-defined]


def _write(state: State, folder: Path) -> None:
    import torch.distributed.checkpoint as dcp  # slow, and not needed for the first steps

    try:
        dcp.save(  # type: ignore[attr-defined]
            state, checkpoint_id=folder, process_group=ranks.background_group(), no_dist=ranks.count() == 1
        )
    except dcp.CheckpointException as failed:  # type: ignore[attr-defined]
        error, _traceback = next(iter(failed.failures.values()))
        if isinstance(error.__context__, OSError):  # torch.save hides a full disk behind a complaint about positions
            raise error.__context__ from None
        raise error from None


def _state(policy: Policy, step: int) -> State:
    """All that a checkpoint holds. The weights and Adam's state are the live tensors."""
    # The step is the whole of the schedule's state: each batch brings its own settings.
    return policy.optimizer.state() | {"step": torch.tensor(step), "random": torch.get_rng_state()}


def _stream_beside_training(device: torch.device) -> torch.cuda.Stream | None:
    """A CUDA stream that follows the work queued so far, and holds up none that comes later."""
    if device.type != "cuda":
        return None
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    return stream


def _has_room_for(state: State) -> bool:
    """Whether this host's memory can hold a copy of the state of each of its ranks."""
    ranks_on_this_host = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    copy_bytes = sum(own_shard(tensor).nbytes for tensor in state.values())
    return free_bytes(torch.device("cpu")) > _ROOM_TO_SPARE * ranks_on_this_host * copy_bytes
