"""How the containers of a run tell each other its news and its end: through files on a volume that they share.

    PREFIX-START/
      ended        why the run has ended; empty if it has finished
      news         warnings and restarts, as JSON lines
      ROLE.lock    locked by every container of that role that is still at work

Files work when the config, the buffer or Redis does not. START is the time of the token's file, which Redis's container
touches before any other starts, so no `up` reads the notices of the one before. until-the-end.sh reads `ended` too.
"""

import fcntl
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import IO, Literal, NamedTuple

from tercet.errors import TercetError
from tercet.net import security

VARIABLE = "TERCET_NOTICES"
ANY_SERVICE = "service"  # a role that every service has beside its own

MAX_NEWS_BYTES = 4 << 20  # the volume is in memory; the services' logs have whatever comes after


class News(NamedTuple):
    kind: Literal["warning", "event"]
    message: str


class Notices:
    def __init__(self) -> None:
        if not (os.environ.get(VARIABLE) and os.environ.get(security.TOKEN_FILE)):
            raise TercetError(f"This needs {VARIABLE} and {security.TOKEN_FILE}, which docker-compose.yml sets.")
        self._prefix = os.environ[VARIABLE]
        self._token_file = Path(os.environ[security.TOKEN_FILE])
        self._read_bytes: dict[Path, int] = {}

    def end(self, cause: str = "") -> None:
        """End the run: with the cause of its failure, or with none if it has finished. Only the first call counts."""
        ended = self._file("ended")
        # Process ids repeat across containers.
        draft = ended.with_name(f".{os.urandom(8).hex()}")
        draft.write_text(cause, encoding="utf-8", errors="backslashreplace")
        with suppress(FileExistsError):
            ended.hardlink_to(draft)
        draft.unlink()

    def ending(self) -> str | None:
        """What `end` was given, or None while the run goes on."""
        try:
            return self._file("ended").read_text(encoding="utf-8")
        except FileNotFoundError:
            return None

    def post(self, news: News) -> None:
        # One unbuffered write, since the containers share the file.
        with self._file("news").open("ab", buffering=0) as file:
            if file.tell() < MAX_NEWS_BYTES:
                file.write(json.dumps(news).encode() + b"\n")

    def new_news(self) -> list[News]:
        """What has been posted since the last call."""
        path = self._file("news")
        if not path.exists():
            return []
        with path.open("rb") as file:
            file.seek(self._read_bytes.get(path, 0))
            lines = [line for line in file if line.endswith(b"\n")]
        self._read_bytes[path] = self._read_bytes.get(path, 0) + sum(len(line) for line in lines)
        return [News(*json.loads(line)) for line in lines]

    def join(self, role: str) -> IO[bytes]:
        """Be at work in a role, until the returned file is closed or this process dies."""
        file = self._file(f"{role}.lock").open("ab")
        fcntl.flock(file, fcntl.LOCK_SH)
        return file

    def is_anyone_at_work(self, role: str) -> bool:
        with self._file(f"{role}.lock").open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _file(self, name: str) -> Path:
        """A file of this `up`. It is looked up each time, since a restart of Redis gives them all a new folder."""
        try:
            folder = Path(f"{self._prefix}-{int(self._token_file.stat().st_mtime)}")
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise TercetError(f"The containers cannot share notices: {error.filename}: {error.strerror}.") from None
        return folder / name
