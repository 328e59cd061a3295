"""`tercet run` and `tercet serve` in a terminal: show the progress, and stop at Ctrl-C."""

import signal
import sys
from contextlib import closing

from tercet import run_folder
from tercet.cli import summary
from tercet.cli.progress import Progress
from tercet.config import Config
from tercet.launch.launcher import launch
from tercet.records.metrics_file import read_lines
from tercet.tools.export import leave_final

EXIT_INTERRUPTED = 130


def run_project(config: Config) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    try:
        _run_until_interrupted(config)
    except KeyboardInterrupt:
        print("Stopped. Run the same command again to resume.", file=sys.stderr)
        sys.exit(EXIT_INTERRUPTED)


def _run_until_interrupted(config: Config) -> None:
    try:
        with closing(Progress(config)) as progress:
            result = launch(config, progress)
    except KeyboardInterrupt:
        # A server has no last step. A second Ctrl-C skips this.
        if config.is_serving and (version := leave_final(config, on_replay=print)):
            print(f"Version {version} of the model is in {config.run_dir / run_folder.FINAL}")
            lines, _ = read_lines(config.run_dir)
            if warning := summary.nothing_learned(config, lines):
                print(f"warning: {warning}")
        raise
    progress.summarize(result)
