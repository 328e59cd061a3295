"""The image's entry point, once it is no longer root: `python -m tercet.cli.container COMMAND...`."""

import os
import sys
from pathlib import Path

from tercet.cli.container import notices, project
from tercet.cli.main import prepare_process
from tercet.errors import EXIT_ERROR, TercetError

_SERVICES = ("buffer", "trainer", "explorer", "worker")


def main(command: list[str]) -> None:
    """Show a run's progress, keep one of its services running, or become any other command."""
    match command:
        case []:
            raise TercetError("The container needs a command, such as `tercet run config.yaml`.")
        case ["progress", config, *overrides]:
            from tercet.cli.container.progress import show_progress

            show_progress(Path(config), overrides)
        case ["tercet", name, *arguments] if name in _SERVICES and os.environ.get(notices.VARIABLE):
            from tercet.cli.container.keeper import keep_service

            keep_service(name, arguments)
        case _:
            project.prepare()
            _become(command)


def _become(command: list[str]) -> None:
    try:
        os.execvp(command[0], command)
    except OSError as error:
        raise TercetError(f"{command[0]} cannot be run: {error.strerror}.") from None


if __name__ == "__main__":
    prepare_process()
    try:
        main(sys.argv[1:])
    except TercetError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_ERROR)
