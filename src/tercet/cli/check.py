"""`tercet check`: what a run would see, without loading weights."""

import asyncio
import itertools
import statistics
import textwrap
from typing import TYPE_CHECKING

from tercet.cli.progress import printable
from tercet.config import Config
from tercet.data.rows import Row, gold_answer, lookup
from tercet.data.sets import TaskSet
from tercet.data.tasks import Prompt, TaskReader
from tercet.errors import TercetError
from tercet.launch.preflight import check_models_and_code, located, rows_of
from tercet.models.source import model_limits
from tercet.net import security
from tercet.records.experience import Experience
from tercet.rewards.scoring import EpisodeOutput, Scorer, Scores, TrainerState
from tercet_buffer.run.tasksets import TaskSets

if TYPE_CHECKING:
    from tercet.chat.renderer import Chat

SHOWN = 2
SCORED = 16
MEASURED = 2000
_TYPICAL_PROMPT = 1000  # tokens, where there are no tasks to measure
# A gold answer is not expected to do well on these.
_NOT_ABOUT_THE_ANSWER = ("length_penalty", "regex")


def check_project(config: Config) -> None:
    tasks, scorer = TaskSets(config), Scorer(config)
    sets = [*tasks.train.sets, *tasks.held_out.sets]
    prompts = {each: _read_all(config, each) for each in sets}
    check_models_and_code(config)
    if config.mode == "serve":
        security.check_listening(config.serve.host)
    if not sets:
        source = "what agents send" if config.mode == "serve" else "stored groups"
        _say(f"The project is valid. It trains on {source}, so there are no prompts to show.")
        for warning in _estimate(config, _TYPICAL_PROMPT, tasks.steps):
            _say(f"warning: {warning}")
        return
    from tercet.chat.renderer import Chat

    checker = _Checker(config, Chat(config, config.model.path), scorer)
    samples = "" if config.algorithm.is_supervised else f" x {config.rollout.samples} samples"
    plan = f"{tasks.steps} steps of {config.tasks.per_step} tasks{samples}"
    _say(f"{config.model.path}, {config.algorithm.name}: {plan if tasks.train else 'trains on stored groups'}")
    warnings = [warning for each in sets for warning in checker.measure(each)]
    for each in tasks.train.sets or sets[:1]:
        warnings += checker.show_demonstrations(each) if each.source.demonstrations else checker.show_and_score(each)
    trained = set().union(*(prompts[each] for each in tasks.train.sets))
    for each in tasks.held_out.sets:
        if shared := len(prompts[each] & trained):
            warnings.append(
                f"{shared:,} prompts in {each.source.origin} are also training prompts, so they are not held out."
            )
    warnings += _estimate(config, checker.longest, tasks.steps)

    print()
    for warning in warnings:
        _say(f"warning: {warning}")
    _say(f"The project is valid{', with the warnings above' if warnings else ''}. Nothing was trained.")


def _estimate(config: Config, longest_prompt: int, steps: int) -> list[str]:
    from tercet.tools.estimate import describe

    lines, warnings = describe(config, longest_prompt, steps)
    _say("\n".join(lines))
    return warnings


def _read_all(config: Config, tasks: TaskSet) -> set[int]:
    """Returns the hashes of the prompts; none for a workflow, whose tasks may differ in other columns alone."""
    reader, seen = TaskReader(config, tasks.source), set()
    for index, row in rows_of(tasks, MEASURED if tasks.source.reasoning_gym else None):
        with located(tasks, index):
            prompt, _ = (reader.demonstrations if tasks.source.demonstrations else reader.prepare)(row)
        seen.add(hash(str(prompt)))
    return seen - {hash("")} if config.rollout.workflow in ("single_turn", "tools") else set()


class _Checker:
    def __init__(self, config: Config, chat: "Chat", scorer: Scorer) -> None:
        self._config, self._chat, self._scorer = config, chat, scorer
        self.longest = 0

    def measure(self, tasks: TaskSet) -> list[str]:
        config, source, lengths = self._config, tasks.source, []
        reader = TaskReader(config, source)
        for index, row in rows_of(tasks, MEASURED):
            with located(tasks, index):
                if source.demonstrations:
                    lengths.append(max(len(each.tokens) for each in self._demonstrations(reader, row)))
                else:
                    lengths.append(len(self._chat.encode(reader.prepare(row)[0], source.system)))
        self.longest = max(self.longest, *lengths)
        spread = f"{min(lengths)} to {max(lengths)} tokens, median {statistics.median_low(lengths)}"
        what = "rows" if source.demonstrations else "prompts"
        what = what if len(tasks) == len(lengths) else f"the first {what}"
        _say(f"{source.origin}: {len(tasks):,} tasks; {what} have {spread}")

        warnings, context, limit = [], model_limits(config.model).context, config.tasks.max_prompt_tokens
        if limit and not source.demonstrations and (long := sum(length > limit for length in lengths)):
            warnings.append(
                f"{long} prompts in {source.origin} are over `tasks.max_prompt_tokens`, and will be dropped."
            )
        if context and source.demonstrations and (long := sum(length > context for length in lengths)):
            warnings.append(f"{long} rows in {source.origin} will be dropped: the model has {context:,} positions.")
        elif (
            context
            and not source.demonstrations
            and (tight := sum(n + config.rollout.max_new_tokens > context for n in lengths))
        ):
            warnings.append(
                f"{tight} prompts in {source.origin} leave less than `rollout.max_new_tokens` of the model's "
                f"{context:,} positions. Their replies will end early, and one that leaves no room will be dropped."
            )
        return warnings

    def show_demonstrations(self, tasks: TaskSet) -> list[str]:
        reader = TaskReader(self._config, tasks.source)
        for index, row in rows_of(tasks, SHOWN):
            _say(f"\n{tasks.locate(index)}")
            for each in self._demonstrations(reader, row):
                for mask, run in itertools.groupby(
                    zip(each.tokens.tolist(), each.mask.tolist(), strict=True), lambda pair: pair[1]
                ):
                    self._show(str(each.role) if mask else "prompt", [token for token, _ in run], mask)
        return []

    def show_and_score(self, tasks: TaskSet) -> list[str]:
        source, scores, has_gold = tasks.source, [], False
        reader = TaskReader(self._config, source)
        for index, given in rows_of(tasks, SCORED):
            prompt, row = reader.prepare(given)
            gold = gold_answer(row, source.answer)
            has_gold |= (usable := isinstance(gold, str | int | float))
            reply = self._as_reply(str(gold) if usable else "A reply.")
            scores.append(score := self._score(prompt, row, reply, source.answer))
            if index < SHOWN:
                _say(f"\n{tasks.locate(index)}")
                self._show("prompt", self._chat.encode(prompt, source.system), 0)
                self._show(f"reply ({'gold' if usable else 'a stand-in'})", reply.tokens, 1)
                for label, total, parts in zip(
                    ("that reply", "an empty reply"), score.totals, score.by_function, strict=True
                ):
                    if listed := ", ".join(f"{name} {value}" for name, value in parts.items()):
                        _say(f"  reward for {label}: {total} ({listed})")
        if all(score.error for score in scores) and self._config.rollout.workflow == "single_turn":
            raise TercetError(f"{tasks.locate(0)}: {scores[0].error}")
        warnings = [f"{tasks.locate(index)}: {score.error}" for index, score in enumerate(scores) if score.error][:1]
        return warnings + (self._judge(tasks, scores) if has_gold else [])

    def _judge(self, tasks: TaskSet, scores: list[Scores]) -> list[str]:
        warnings = []
        for reward in self._config.rewards:
            pairs = [[each.get(reward.label) for each in score.by_function] for score in scores]
            failing = [
                index for index, (gold, empty) in enumerate(pairs) if _fails(gold, empty) and not scores[index].error
            ]
            if failing and reward.weight > 0 and reward.fn not in _NOT_ABOUT_THE_ANSWER:
                warnings.append(
                    f"the gold answer fails the reward '{reward.label}' in {len(failing)} of {len(scores)} tasks "
                    f"tried: at {tasks.locate(failing[0])} it gets {pairs[failing[0]][0]}, no more than an empty "
                    "reply. Check `tasks.answer` and the reward."
                )
        return warnings

    def _score(self, prompt: Prompt, row: Row, reply: EpisodeOutput, column: str | None) -> Scores:
        return asyncio.run(
            self._scorer.score(prompt, row, [reply, self._as_reply("")], TrainerState(), answer_column=column)
        )

    def _demonstrations(self, reader: TaskReader, row: Row) -> list[Experience]:
        from tercet.chat import demonstrations

        return demonstrations.encode(
            self._chat, *reader.demonstrations(row), reader.source.system, lookup(row, "tools")
        )

    def _as_reply(self, text: str) -> EpisodeOutput:
        end = self._chat.tokenizer.eos_token_id
        return EpisodeOutput(text, self._chat.encode_rendered(text) + ([] if end is None else [end]), "stop")

    def _show(self, title: str, tokens: list[int], mask: int) -> None:
        _say(f"  {title}: {len(tokens)} tokens, mask {mask}")
        _say(textwrap.indent(self._chat.decode(tokens, special=True).rstrip("\n"), "    | ", lambda _: True))


def _fails(gold: float | None, empty: float | None) -> bool:
    return gold is None or gold <= (empty or 0.0)


def _say(text: str) -> None:
    print(printable(text))
