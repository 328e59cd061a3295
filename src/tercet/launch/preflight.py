"""Find mistakes in a project before any model loads."""

import importlib.util
import json
import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager

from tercet import vllm_setup
from tercet.config import Config
from tercet.config.algorithm import PARTS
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
IMPORT_TIMEOUT_S = 120.0


def rows_of(tasks: TaskSet, limit: int | None = None) -> Iterator[tuple[int, Row]]:
    """As a worker gets them."""
    for index in range(len(tasks))[:limit]:
        yield index, json.loads(json.dumps(tasks.row(index), default=str))


@contextmanager
def located(tasks: TaskSet, index: int) -> Iterator[None]:
    try:
        yield
    except TercetError as error:
        raise TercetError(f"{tasks.locate(index)}: {error}") from None


def check_models_and_code(config: Config) -> None:
    load_workflow(config)
    for key in PARTS:
        if ":" in (reference := getattr(config.algorithm, key)):
            load_function(reference, f"algorithm.{key}")
    check_start(config)
    vllm_setup.check(config)
    for name in config.monitor.backends:
        if not importlib.util.find_spec(name):
            raise TercetError(f"monitor.backends: {name} is not installed. Install Tercet's `{name}` extra.")
    if teacher := config.algorithm.teacher:
        check_model(config.model.model_copy(update={"path": teacher}), "algorithm.teacher")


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
        for each in (*tasks.train.sets, *tasks.held_out.sets):
            reader, is_slow = TaskReader(config, each.source), each.source.map or each.source.reasoning_gym
            for index, row in rows_of(each, SLOW_ROWS_BEFORE_A_RUN if is_slow else ROWS_BEFORE_A_RUN):
                with located(each, index):
                    (reader.demonstrations if each.source.demonstrations else reader.prepare)(row)
        check_models_and_code(config)
    except TercetError as error:
        return str(error)
    return None
