"""Kills the launcher's children, and theirs, when the launcher is gone, however it went.

Each child leads a session and writes its id to this process's standard input. A negative id withdraws one.
The input ends when the launcher does.
"""

import sys
from pathlib import Path

from tercet.launch.lineage import kill_all


def main(services_file: Path, mark: int) -> None:
    sessions: set[int] = set()
    for line in sys.stdin:
        session = int(line)
        if session > 0:
            sessions.add(session)
        else:
            sessions.discard(-session)
    kill_all(sessions, mark)
    services_file.unlink(missing_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
