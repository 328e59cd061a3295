"""`tercet run` and `tercet serve` in a terminal: show the progress, and stop at Ctrl-C."""

import os
import shlex
import signal
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from types import FrameType

from tercet import run_folder
from tercet.cli import summary
from tercet.cli.progress import Progress
from tercet.config import Config
from tercet.launch.launcher import launch
from tercet.records.metrics_file import read_lines
from tercet.tools.export import leave_final

EXIT_INTERRUPTED = 130

_STDERR = 2


def run_project(config: Config) -> None:
    _on_stop_signals(_interrupt_unless_stopping)
    try:
        _run_until_interrupted(config)
    except KeyboardInterrupt:
        _on_stop_signals(signal.SIG_IGN)
        print("Stopped. Run the same command again to resume.", file=sys.stderr)
        sys.exit(EXIT_INTERRUPTED)


def _run_until_interrupted(config: Config) -> None:
    try:
        with closing(Progress(config)) as progress:
            result = launch(config, progress)
    except KeyboardInterrupt:
        if config.is_serving:  # a server has no last step
            _leave_the_model(config)
        raise
    progress.summarize(result)


def _leave_the_model(config: Config) -> None:
    """Write a stopped server's `final/`, and say where the weights are."""

    def allow_to_skip(message: str) -> None:
        _on_stop_signals(_interrupt_once)
        print(f"{message} Ctrl-C skips this.", flush=True)

    final = config.run_dir / run_folder.FINAL
    try:
        version = leave_final(config, on_replay=allow_to_skip)
    except KeyboardInterrupt:
        command = f"tercet export {shlex.quote(str(config.run_dir))} OUT"
        print(f"{final} has not been updated. Nothing is lost: `{command}` rebuilds the newest weights.")
        raise
    if not version:
        print(f"No step has been trained, so the weights are still those of {config.model.path}.")
        return
    print(f"Version {version} of the model is in {final}")
    lines, _ = read_lines(config.run_dir)
    if warning := summary.nothing_learned(config, lines):
        print(f"warning: {warning}")


def _on_stop_signals(handler: Callable[[int, FrameType | None], None] | signal.Handlers) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, handler)


def _interrupt_unless_stopping(number: int, frame: FrameType | None) -> None:
    """Stop the run. If it is stopping already, let it finish moving the weights out of memory."""
    error = sys.exception()
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    if error is None:
        raise KeyboardInterrupt
    with suppress(OSError):
        os.write(_STDERR, b"Stopping, as soon as the weights are saved.\n")  # the signal may have come within a `print`


def _interrupt_once(number: int, frame: FrameType | None) -> None:
    _on_stop_signals(signal.SIG_IGN)
    raise KeyboardInterrupt
