"""Find mistakes in a project before any model loads."""

import importlib.util
import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager

from tercet import vllm_setup
from tercet.config import Config
from tercet.config.algorithm import PARTS
from tercet.config.paths import chat_template_text
from tercet.data import row_images
from tercet.data.rows import Row
from tercet.data.sets import TaskSet
from tercet.data.tasks import TaskReader
from tercet.errors import TercetError
from tercet.launch.processes import Processes
from tercet.models.source import check_model, check_start
from tercet.rewards.scoring import Scorer
from tercet.usercode import load_function
from tercet.workflows.loading import load_workflow
from tercet_buffer.run.tasksets import TaskSets

# A bad row further down is dropped with its reason when the run reaches it. `tercet check` reads them all.
ROWS_BEFORE_A_RUN = 10_000
SLOW_ROWS_BEFORE_A_RUN = 1  # those that are mapped or generated
ILLUSTRATED_ROWS_BEFORE_A_RUN = 100
IMPORT_TIMEOUT_S = 120.0


def rows_of(tasks: TaskSet, limit: int | None = None) -> Iterator[tuple[int, Row]]:
    """The first rows with their indices, as a worker gets them: through JSON."""
    for index in range(len(tasks))[:limit]:
        yield index, row_images.through_json(tasks.packed_row(index))


@contextmanager
def located(tasks: TaskSet, index: int) -> Iterator[None]:
    """Put a row's file and line in front of an error about it."""
    try:
        yield
    except TercetError as error:
        raise TercetError(f"{tasks.locate(index)}: {error}") from None


def check_models_and_code(config: Config) -> None:
    """Import the user's functions, and check that the models and the optional packages are there."""
    load_workflow(config)
    for key in PARTS:
        reference = getattr(config.algorithm, key)
        if ":" in reference:
            load_function(reference, f"algorithm.{key}")
    check_start(config)
    if config.model.chat_template:
        chat_template_text(config.model.chat_template)
    vllm_setup.check(config)
    for name in config.monitor.backends:
        if not importlib.util.find_spec(name):
            raise TercetError(f"monitor.backends: {name} is not installed. Install Tercet's `{name}` extra.")
    if teacher := config.algorithm.teacher:
        check_model(config.model.model_copy(update={"path": teacher}), "algorithm.teacher")


def preflight(config: Config, tasks: TaskSets, processes: Processes) -> None:
    """Try the user's code and first rows, and raise the first problem. Call it before any thread has been started."""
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


def _read_first_rows(config: Config, tasks: TaskSet) -> None:
    reader = TaskReader(config, tasks.source)
    read = reader.demonstrations if tasks.source.demonstrations else reader.prepare
    is_slow = tasks.source.map or tasks.source.reasoning_gym
    illustrated = 0
    for index in range(min(len(tasks), SLOW_ROWS_BEFORE_A_RUN if is_slow else ROWS_BEFORE_A_RUN)):
        packed = tasks.packed_row(index)
        with located(tasks, index):
            read(row_images.through_json(packed))
        illustrated += bool(packed.files)
        if illustrated == ILLUSTRATED_ROWS_BEFORE_A_RUN:
            break


def _find_problem(config: Config, tasks: TaskSets) -> str | None:
    try:
        Scorer(config)
        for task_set in (*tasks.train.sets, *tasks.held_out.sets):
            _read_first_rows(config, task_set)
        check_models_and_code(config)
    except TercetError as error:
        return str(error)
    return None
