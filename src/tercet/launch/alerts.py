"""What a service tells the launcher: its warnings, and the cause if it stops for good.

Its log is text for people, mixed with whatever libraries and user code print. So these records also go, as JSON lines,
to a file of their own, which the launcher names in the environment.
"""

import json
import logging
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

VARIABLE = "TERCET_ALERTS"


@dataclass(frozen=True)
class Alert:
    kind: Literal["warning", "cause"]
    message: str


class WarningHandler(logging.Handler):
    """Sends each log record of level WARNING or above to the launcher."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            send(Alert("warning", self.format(record)))
        except Exception:
            self.handleError(record)


def send(alert: Alert) -> None:
    """Append an alert to the file. A service that was started by hand has none."""
    if path := os.environ.get(VARIABLE):
        # One unbuffered write, since ranks and forks share the file.
        with Path(path).open("ab", buffering=0) as file:
            file.write(json.dumps(asdict(alert)).encode() + b"\n")


class AlertReader:
    """Follows one service's file, which it first empties."""

    def __init__(self, path: Path) -> None:
        self.path, self._offset = path, 0
        path.write_bytes(b"")

    def read_new(self) -> list[Alert]:
        try:
            with self.path.open("rb") as file:
                file.seek(self._offset)
                lines = [line for line in file if line.endswith(b"\n")]
        except FileNotFoundError:  # someone has cleared the logs
            self._offset = 0
            return []
        self._offset += sum(len(line) for line in lines)
        alerts = []
        for line in lines:
            try:
                alerts.append(Alert(**json.loads(line)))
            except ValueError:  # a full disk cut it short; the log has what there is
                continue
        return alerts
