"""The workflow that a config names."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

from tercet.config import Config
from tercet.errors import TercetError, did_you_mean
from tercet.usercode import USER_ERRORS, describe_failure, load_function
from tercet.workflows.episodes import Episode, Model, Task

Workflow = Callable[[Task, Model], Awaitable[Any]]

BUILT_IN = {
    "single_turn": "tercet.workflows.loading:single_turn",
    "tools": "tercet.workflows.tools:Tools",
    "environment": "tercet.workflows.environments:Environment",
    "gymnasium": "tercet.workflows.environments:Gymnasium",
}


async def single_turn(task: Task, model: Model) -> list[Episode]:
    return await model.sample(task.prompt)


def load_workflow(config: Config) -> Workflow:
    """A function gets `workflow_args` on each call, and a class when it is made."""
    name, arguments = config.rollout.workflow, config.rollout.workflow_args
    if ":" not in name and name not in BUILT_IN:
        raise TercetError(
            f"rollout.workflow: '{name}' is not built in.{did_you_mean(name, BUILT_IN)}"
            " Name your own as file.py:function."
        )
    found: Any = load_function(BUILT_IN.get(name, name), "rollout.workflow")
    try:
        if inspect.isclass(found):
            found, arguments = cast(Any, found)(**arguments), {}
        if not inspect.iscoroutinefunction(found if inspect.isroutine(found) else type(found).__call__):
            raise TypeError("it should be `async def`, and take a task and a model")
        inspect.signature(found).bind(None, None, **arguments)
    except USER_ERRORS as error:
        raise TercetError(
            f"rollout.workflow cannot be set up with its `workflow_args`:\n{describe_failure(error)}"
        ) from None
    return partial(found, **arguments)
