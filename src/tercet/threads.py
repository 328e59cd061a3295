"""How torch's threads wait for each other on a CPU."""

import os

# By default, a thread that is done spins for milliseconds. Beside any other busy process, it then takes the core from
# the very thread that it waits for. This many turns last microseconds, which still bridges two operators in a row.
_SPIN_COUNT = "1000"


def spin_briefly() -> None:
    """Have OpenMP's idle threads soon sleep, here and in child processes. Call it before torch is imported."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _SPIN_COUNT)
