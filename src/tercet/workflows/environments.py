"""The `environment` and `gymnasium` workflows: the model acts in turns on something that answers with rewards."""

import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from tercet.errors import TercetError
from tercet.usercode import load_function
from tercet.workflows.episodes import Episode, Json, Model, PromptTooLongError, Task

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_HIGHLIGHTED = re.compile(r"\x1b\[4\dm(.*?)\x1b\[0m")


class Environment:
    """`environment(task)` makes an object with `reset() -> text` and `step(reply) -> (text, reward, done)`."""

    def __init__(self, environment: str | Callable[[Task], Any], max_turns: int = 16) -> None:
        self._make = (
            load_function(environment, "rollout.workflow_args.environment")
            if isinstance(environment, str)
            else environment
        )
        self._max_turns = max_turns

    async def __call__(self, task: Task, model: Model) -> list[Episode]:
        async def play(episode: Episode) -> None:
            environment = await _resolved(self._make(task))
            try:
                await self._play(episode, environment, list(task.messages))
            finally:
                await _resolved(getattr(environment, "close", tuple)())

        return await model.play(play)

    async def _play(self, episode: Episode, environment: Any, messages: list[Json]) -> None:
        seen = str(await _resolved(environment.reset()))
        if messages and messages[-1]["role"] == "user":  # many templates want the roles to alternate
            seen = f"{messages.pop()['content']}\n\n{seen}".strip()
        messages.append({"role": "user", "content": seen})
        messages.append(await episode.chat(messages))
        with suppress(PromptTooLongError):  # the episode ends where the context does
            for turn in range(1, self._max_turns + 1):
                seen, reward, done = await _resolved(environment.step(episode.text))
                episode.reward, episode.info["turns"] = (episode.reward or 0.0) + float(reward), turn
                if done or turn == self._max_turns:
                    return
                messages.append({"role": "user", "content": str(seen)})
                messages.append(await episode.chat(messages))


class GymEnvironment:
    """A Gymnasium environment with discrete actions, as text. A reply's last action word is its action."""

    def __init__(
        self,
        env: Any,
        actions: Sequence[str] = (),
        *,
        seed: int | None = None,
        describe: Callable[[Any, Any], str] | None = None,
        invalid_reward: float = 0.0,
    ) -> None:
        """`describe(env, observation)` defaults to what the environment renders as text, or else the observation."""
        count = getattr(env.action_space, "n", None)
        self._actions = [str(action).casefold() for action in actions or range(count or 0)]
        if len(self._actions) != count:
            raise TercetError(
                f"`actions` should name each of a discrete space's actions, and this is {env.action_space}."
            )
        self._env, self._seed, self._describe, self._invalid_reward = env, seed, describe or _describe, invalid_reward
        self._words = re.compile(rf"(?<!\w)({'|'.join(map(re.escape, self._actions))})(?!\w)")

    def reset(self) -> str:
        return self._describe(self._env, self._env.reset(seed=self._seed)[0])

    def step(self, reply: str) -> tuple[str, float, bool]:
        if not (named := self._words.findall(reply.casefold())):
            return f"Answer with one of: {', '.join(self._actions)}.", self._invalid_reward, False
        action = self._actions.index(named[-1]) + int(self._env.action_space.start)
        observation, reward, terminated, truncated, _ = self._env.step(action)
        return self._describe(self._env, observation), float(reward), bool(terminated or truncated)

    def close(self) -> None:
        self._env.close()


class Gymnasium(Environment):
    """A row's `kwargs` column adds to `kwargs`. A task's episodes share a seed: its `seed` column, or its own."""

    def __init__(
        self,
        id: str,
        actions: Sequence[str] = (),
        kwargs: Json | None = None,
        describe: str | None = None,
        invalid_reward: float = 0.0,
        max_turns: int = 16,
    ) -> None:
        try:
            import gymnasium
        except ImportError:
            raise TercetError("The `gymnasium` workflow needs Tercet's `gymnasium` extra.") from None
        describer = load_function(describe, "rollout.workflow_args.describe") if describe else None

        def make(task: Task) -> GymEnvironment:
            env = gymnasium.make(id, **(kwargs or {}) | (task.row.get("kwargs") or {}))
            seed = task.seed if task.row.get("seed") is None else int(task.row["seed"])
            return GymEnvironment(env, actions, seed=seed, describe=describer, invalid_reward=invalid_reward)

        super().__init__(make, max_turns)


def _describe(env: Any, observation: Any) -> str:
    if env.render_mode != "ansi":
        return str(observation)
    return _COLOUR.sub("", _HIGHLIGHTED.sub(r"[\1]", env.render())).strip()


async def _resolved(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
