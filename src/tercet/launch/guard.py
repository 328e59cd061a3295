"""A small process beside one that has no launcher, such as a service in a container.

When that process ends, the guard kills whatever it has started. If `TERCET_FROZEN_AFTER_S` is set, the guard also kills
it when it freezes. That is not the default, since there may be nothing to start it again.
"""

import os
import subprocess
import sys
import time
from functools import partial

import psutil

from tercet.launch import alerts, lineage

_GUARDED = "TERCET_GUARDED"
_FREEZES = "TERCET_FROZEN_AFTER_S"  # `freezes.VARIABLE`, without the cost of importing gRPC
_PARENT_CHECK_S = 0.2


def start(name: str, listen: str = "") -> None:
    """Give this process a guard, unless a launcher or a guard has it already. A service passes its gRPC address."""
    if alerts.VARIABLE in os.environ or _GUARDED in os.environ:
        return
    if os.environ.get(_FREEZES):
        from tercet.launch import freezes

        freezes.limit_s()  # a bad value is this process's error
    os.environ[_GUARDED] = "1"
    mark = lineage.new_mark()
    address = listen.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")
    subprocess.Popen(
        [sys.executable, "-P", "-m", "tercet.launch.guard", name, address, str(os.getpid()), str(mark)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    lineage.put_mark(os.getpid(), mark)


def _guard(name: str, address: str, parent: int, mark: int) -> None:
    if os.environ.get(_FREEZES) and os.getppid() == parent:
        from tercet.launch import freezes

        watched = freezes.Watched(name, psutil.Process(parent), address or None)
        tell = partial(print, file=sys.stderr, flush=True)
        freezes.FreezeWatch(partial(freezes.with_helpers, watched), tell).start()
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_S)
    lineage.kill_all((), mark)


if __name__ == "__main__":
    _guard(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
