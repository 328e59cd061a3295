"""What `docker compose up` shows: the lines that `tercet run` prints, and last of all the cause of a failure."""

import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from tercet import run_folder
from tercet.cli.container import keeper, notices
from tercet.cli.container.notices import Notices
from tercet.cli.progress import Progress
from tercet.cli.text import printable, say
from tercet.config import Config, load_config
from tercet.errors import TercetError
from tercet.launch.launcher import POLL_S, Result, Start
from tercet.net import rpc
from tercet.v1 import buffer_pb2
from tercet.v1.buffer_pb2_grpc import BufferServiceStub
from tercet_buffer.reports import LedgerReader

HOST_PROJECT = "TERCET_HOST_PROJECT"  # where the host has the working folder

_PATIENCE_S = 30  # for the other containers to stop
_EXIT_INTERRUPTED = 130


def show_progress(path: Path, overrides: Sequence[str]) -> None:
    """Follow the run until every service has stopped. Raises with the cause if it has failed."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    board = Notices()
    own_error = None
    try:
        try:
            _follow(load_config(path, overrides), board)
        except TercetError as error:
            own_error = str(error)
            board.end(own_error)
        _outlast_the_services(board)
    except KeyboardInterrupt:
        print("Stopped. Run the same command again to resume.", file=sys.stderr)
        sys.exit(_EXIT_INTERRUPTED)
    if cause := board.ending() or own_error:
        raise TercetError(printable(cause))


def _follow(config: Config, board: Notices) -> None:
    say("Starting the services.")
    buffer_address = keeper.buffer_address()
    has_started = False
    with closing(Progress(config)) as progress, rpc.blocking_channel(buffer_address) as channel:
        buffer = BufferServiceStub(channel)
        while (ending := board.ending()) is None:
            _show_news(board, progress)
            status = keeper.ask_status(buffer)
            if status and status.state == buffer_pb2.RUN_STATE_RUNNING:
                if not has_started:
                    progress.on_start(Start(status.step, status.steps, buffer_address))
                    has_started = True
                progress.on_status(status)
            time.sleep(POLL_S)
        _show_news(board, progress)
        if ending:
            return
        with LedgerReader(config) as ledger:  # the buffer may have gone by now
            status = ledger.status()
        if has_started:
            progress.on_status(status)
        progress.summarize(Result(status, was_finished_before=not has_started))
    _say_where_the_host_has_it(config)


def _show_news(board: Notices, progress: Progress) -> None:
    for news in board.new_news():
        if news.kind == "warning":
            progress.on_warning(news.message)
        else:
            progress.on_restart(news.message)


def _say_where_the_host_has_it(config: Config) -> None:
    final = config.run_dir / run_folder.FINAL
    result = final if final.is_dir() else config.run_dir
    if os.environ.get(HOST_PROJECT) and result.is_relative_to(Path.cwd()):
        say(f"On the host, {result} is {Path(os.environ[HOST_PROJECT]) / result.relative_to(Path.cwd())}")


def _outlast_the_services(board: Notices) -> None:
    """Wait until they have stopped, so that nothing is printed after the cause."""
    time.sleep(keeper.LINGER_S)  # one may be only just starting
    deadline = time.monotonic() + _PATIENCE_S
    while board.is_anyone_at_work(notices.ANY_SERVICE) and time.monotonic() < deadline:
        time.sleep(keeper.POLL_S)
    keeper.stop_redis()
