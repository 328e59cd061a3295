"""The `tools` workflow: Python functions that the model may call."""

import inspect
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, cast

from pydantic import PydanticUserError, TypeAdapter, validate_call

from tercet.data.tasks import Messages
from tercet.errors import TercetError, first_line
from tercet.usercode import USER_ERRORS, load_function
from tercet.workflows.episodes import Episode, Model, PromptTooLongError, Task


class ToolLoop:
    """The `tools` workflow, in which an episode goes on until the model answers without calling a tool."""

    def __init__(self, tools: Sequence[str], max_turns: int = 8, max_result_chars: int = 4000) -> None:
        functions = [load_function(reference, "rollout.workflow_args.tools") for reference in tools]
        self.schemas = [_schema(function) for function in functions]
        self._functions = {function.__name__: validate_call(function) for function in functions}
        self._max_turns, self._max_result_chars = max_turns, max_result_chars

    async def __call__(self, task: Task, model: Model) -> list[Episode]:
        return await model.play(lambda episode: self._play(episode, list(task.messages)))

    async def _play(self, episode: Episode, messages: Messages) -> None:
        messages.append(await episode.chat(messages, tools=self.schemas))
        with suppress(PromptTooLongError):  # the episode ends where the context does
            for _ in range(self._max_turns - 1):
                calls = messages[-1].get("tool_calls")
                if not calls:
                    return
                for call in calls:
                    result = await self._call(**call["function"])
                    content = result[: self._max_result_chars]
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": content})
                messages.append(await episode.chat(messages, tools=self.schemas))

    async def _call(self, name: str, arguments: str) -> str:
        """Run a tool, and return its result as text. A failure is returned too, for the model to learn from."""
        if name not in self._functions:
            return f"Error: there is no tool '{name}'. The tools are: {', '.join(self._functions)}."
        try:
            result = self._functions[name](**json.loads(arguments))
            if inspect.isawaitable(result):
                result = await result
            return result if isinstance(result, str) else json.dumps(result, default=str, ensure_ascii=False)
        except USER_ERRORS as error:
            # pydantic's errors end with a link, which is of no use to a model.
            lines = (line.strip() for line in str(error).splitlines() if "For further information" not in line)
            return f"{type(error).__name__}: {' '.join(lines)}"


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    """Describe a function as a tool in OpenAI's form, from its signature and docstring."""
    try:
        parameters = TypeAdapter[Any](cast(Any, function)).json_schema()
    except PydanticUserError as error:
        raise TercetError(
            f"The tool {function.__name__} has a parameter that JSON cannot hold: {first_line(error)}"
        ) from None
    parameters.pop("additionalProperties", None)
    for parameter in parameters.get("properties", {}).values():
        parameter.pop("title", None)
    described = {"name": function.__name__, "description": inspect.getdoc(function) or "", "parameters": parameters}
    return {"type": "function", "function": described}
