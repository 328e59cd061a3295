"""Start the trainer's other ranks on this host, and tie their lives together. Under torchrun, that does the starting.

`torch.multiprocessing` starts them here, and they meet through a file. torchrun's own store would listen on every
network interface, with no token.
"""

import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from tercet import scratch
from tercet.launch import machine

if TYPE_CHECKING:
    from torch.multiprocessing.spawn import ProcessContext

_PARENT_CHECK_S = 0.2


def start_ranks(count: int, run_trainer: Callable[[], None]) -> int:
    """Start the ranks after the first, each with `run_trainer`, and return this process's own rank.

    When any rank dies they all do, and whatever started the first one starts them again.
    """
    was_started_as_a_rank = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if was_started_as_a_rank:
        if "LOCAL_RANK" in os.environ:
            threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
        return int(os.environ["RANK"])
    if count > 1:
        from torch.multiprocessing.spawn import spawn

        rendezvous = (scratch.folder() / "ranks").absolute().as_uri()
        os.environ.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count), TERCET_RENDEZVOUS=rendezvous, RANK="0")
        with machine.starting_python():
            others = spawn(_run_rank, (run_trainer,), nprocs=count - 1, join=False)
        threading.Thread(target=_end_with_first_failure, args=[others], daemon=True).start()
    return 0


def _run_rank(index: int, run_trainer: Callable[[], None]) -> None:
    rank = str(index + 1)
    os.environ.update(RANK=rank, LOCAL_RANK=rank)
    os.environ.pop("PYTHONSAFEPATH")  # it was for this process's start, and not for programs that user code runs
    run_trainer()


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_S)
    os._exit(1)


def _end_with_first_failure(ranks: "ProcessContext") -> None:
    """Wait for a rank to fail, and end this process in the same way, which tells the launcher what happened."""
    from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

    try:
        while not ranks.join():
            pass
    except ProcessExitedException as failure:
        if failure.exit_code < 0:
            os.kill(os.getpid(), -failure.exit_code)
        os._exit(abs(failure.exit_code))
    except ProcessRaisedException as failure:
        print(failure, flush=True)
        os._exit(1)
