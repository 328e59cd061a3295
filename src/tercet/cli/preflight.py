"""Find mistakes in a project before any model loads."""

import multiprocessing
from collections.abc import Iterator

from tercet.cli.processes import Processes
from tercet.config import Config
from tercet.errors import TercetError
from tercet.models.source import check_model
from tercet.rewards.scoring import Scorer
from tercet.tasks import Prompt, Row, TaskFile, TaskReader
from tercet_buffer.tasksets import TaskSets

# A bad row further down is dropped with its reason when the run reaches it. `tercet check` reads them all.
ROWS_BEFORE_A_RUN = 10_000
MAPPED_ROWS_BEFORE_A_RUN = 1
IMPORT_TIMEOUT_S = 120.0


def prepared_rows(reader: TaskReader, file: TaskFile, limit: int | None = None) -> Iterator[tuple[Prompt, Row]]:
    for index in range(len(file))[:limit]:
        try:
            yield reader.prepare(file[index].row)
        except TercetError as error:
            raise TercetError(f"{file.locate(index)}: {error}") from None


def preflight(config: Config, tasks: TaskSets, processes: Processes) -> None:
    """Call this before the process has started any thread."""
    # In a fork, so that whatever the user's code loads on import does not stay in the launcher's memory.
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def trial() -> None:
        processes.adopt_this_fork()
        sender.send(_find_problem(config, tasks))

    fork = context.Process(target=trial)
    fork.start()
    sender.close()
    try:
        if not receiver.poll(max(IMPORT_TIMEOUT_S, config.rollout.timeout_s)):
            raise TercetError("Importing your rewards and calling `tasks.map` took longer than `rollout.timeout_s`.")
        if problem := receiver.recv():
            raise TercetError(problem)
    except EOFError:
        raise TercetError("The process crashed while it imported your rewards or called `tasks.map`.") from None
    finally:
        fork.kill()
        fork.join()
        processes.forget(fork.pid or 0)


def _find_problem(config: Config, tasks: TaskSets) -> str | None:
    try:
        Scorer(config)
        reader = TaskReader(config)
        for file in tasks.files:
            for _ in prepared_rows(reader, file, MAPPED_ROWS_BEFORE_A_RUN if config.tasks.map else ROWS_BEFORE_A_RUN):
                pass
        check_model(config.model)
    except TercetError as error:
        return str(error)
    return None
