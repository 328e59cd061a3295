"""Call a function in the form that it was written for: TRL's, verl's or Trinity-RFT's. Its parameters tell which."""

import asyncio
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tercet.config.data import FunctionConfig
from tercet.data.tasks import lookup
from tercet.errors import TercetError, did_you_mean
from tercet.usercode import USER_ERRORS, describe_failure, load_function

_BY_GROUP = {"completions", "completion_ids", "prompts", "rewards", "finish_reasons", "solution_strs"}
_BY_SAMPLE = {"solution_str", "response"}


@dataclass(frozen=True)
class Replies:
    """One group, as every form's arguments."""

    keywords: dict[str, Any]  # what TRL would pass
    on_request: dict[str, Any]  # more, for a function that names them
    texts: list[str]
    gold: Any
    row: Mapping[str, Any]


class Function:
    """Creating one imports the user's code, and calls it if it is a class or a factory."""

    def __init__(self, config: FunctionConfig, key: str, built_in: Mapping[str, str]) -> None:
        if ":" not in config.fn and config.fn not in built_in:
            raise TercetError(
                f"{key}: '{config.fn}' is not built in.{did_you_mean(config.fn, built_in)} "
                "Name your own as file.py:function or package.module:function."
            )
        self.label, self._is_built_in, self._bound = config.label, config.fn in built_in, dict(config.args)
        self._function = load_function(built_in.get(config.fn, config.fn), key)
        self._names, self._takes_all = _parameters(self._function)
        is_reward = self._names & (_BY_GROUP | _BY_SAMPLE) or (self._takes_all and not config.args)
        if inspect.isclass(self._function) or not is_reward:
            try:
                self._function, self._bound = self._function(**config.args), {}
                if not callable(self._function):
                    raise TypeError("it takes no `completions`, `solution_str` or `response`, and returns no function")
            except USER_ERRORS as error:
                raise TercetError(f"{key}: '{self.label}' cannot be set up:\n{describe_failure(error)}") from None
            self._names, self._takes_all = _parameters(self._function)

    async def __call__(self, replies: Replies) -> Any:
        """What it returns for the group; for a function of one sample, a list of what it returns for each."""
        source, info, count = lookup(replies.row, "data_source"), lookup(replies.row, "extra_info"), len(replies.texts)
        if "solution_strs" in self._names:
            lists = {"data_sources": source, "ground_truths": replies.gold, "extra_infos": info}
            return await self._call(
                {name: [each] * count for name, each in lists.items()} | {"solution_strs": replies.texts}
            )
        if "solution_str" in self._names:
            shared = {"data_source": source, "ground_truth": replies.gold, "extra_info": info or {}}
            calls = [shared | {"solution_str": text} for text in replies.texts]
        elif "response" in self._names and "completions" not in self._names:
            shared = {"truth": replies.gold, "prompt": replies.keywords["prompts"][0]}
            calls = [shared | {"response": text} for text in replies.texts]
        else:
            return await self._call(replies.keywords | self._asked_for(replies))
        results = await asyncio.gather(*map(self._call_catching, calls))
        if failure := next((each for each in results if isinstance(each, BaseException)), None):
            raise failure
        return [
            _from_parts(each, "solution_str" in self._names) if isinstance(each, Mapping) else each for each in results
        ]

    def _asked_for(self, replies: Replies) -> dict[str, Any]:
        """Whatever it names that TRL would not pass: our own keywords, and columns whose names are in another case."""
        count, extra = len(replies.texts), {}
        for name in self._names - replies.keywords.keys():
            if name in replies.on_request:
                extra[name] = replies.on_request[name]
            elif (value := lookup(replies.row, name)) is not None:
                extra[name] = [value] * count
        if "answer" in self._names and (self._is_built_in or "answer" not in replies.keywords | extra):
            extra["answer"] = [replies.gold] * count
        return extra

    async def _call(self, keywords: dict[str, Any]) -> Any:
        accepted = {name: value for name, value in keywords.items() if self._takes_all or name in self._names}
        result = self._function(**accepted | self._bound)
        return await result if inspect.isawaitable(result) else result

    async def _call_catching(self, keywords: dict[str, Any]) -> Any:
        """In a task of its own, a SystemExit would stop the event loop."""
        try:
            return await self._call(keywords)
        except USER_ERRORS as error:
            return error


def _from_parts(parts: Mapping[str, Any], has_score: bool) -> Mapping[str, Any]:
    """verl's dict names its score; Trinity-RFT's values add up to it."""
    return parts if has_score else {**parts, "score": sum(parts.values())}


def _parameters(function: Callable[..., Any]) -> tuple[set[str], bool]:
    """Their names, and whether any other keyword is taken too."""
    try:
        parameters: Iterable[inspect.Parameter] = inspect.signature(function).parameters.values()
    except ValueError:  # a function written in C may have no signature
        return set(), True
    return {each.name for each in parameters}, any(each.kind is each.VAR_KEYWORD for each in parameters)
