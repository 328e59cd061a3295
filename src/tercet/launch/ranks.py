"""Start the trainer's other ranks on this host, and tie their lives together. Under torchrun, it does the starting."""

import os
import subprocess
import sys
import threading
import time

from tercet import scratch
from tercet.config import Config


def start_ranks(config: Config) -> int:
    """Returns this process's rank. When any rank dies they all do, and whatever started the first starts them again."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        if "LOCAL_RANK" in os.environ:
            threading.Thread(target=_die_with_parent, args=[os.getppid()], daemon=True).start()
        return int(os.environ["RANK"])
    if (count := config.trainer.count) > 1:
        meeting = (scratch.folder() / "ranks").absolute().as_uri()
        os.environ.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count), TERCET_RENDEZVOUS=meeting, RANK="0")
        for rank in range(1, count):
            environment = os.environ | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            child = subprocess.Popen([sys.executable, "-P", "-m", "tercet", *sys.argv[1:]], env=environment)
            threading.Thread(target=_die_with_child, args=[child], daemon=True).start()
    return 0


def _die_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _die_with_child(child: "subprocess.Popen[bytes]") -> None:
    if (code := child.wait()) < 0:
        os.kill(os.getpid(), -code)
    if code:
        os._exit(code)
