"""`tercet check`: what a run would see, without loading weights."""

import asyncio
import statistics
import textwrap
from typing import TYPE_CHECKING

from tercet.cli.preflight import prepared_rows
from tercet.cli.progress import printable
from tercet.config import Config
from tercet.errors import TercetError
from tercet.models.source import check_model, model_limits
from tercet.rewards.scoring import Sample, Scorer, Scores, TrainerState
from tercet.tasks import Prompt, Row, TaskFile, TaskReader
from tercet_buffer.tasksets import TaskSets

if TYPE_CHECKING:
    from tercet.chat import Chat

SHOWN = 2
SCORED = 16
MEASURED = 2000


def check_project(config: Config) -> None:
    tasks, reader, scorer = TaskSets(config), TaskReader(config), Scorer(config)
    files = tasks.files
    rows = [[row for index, row in enumerate(prepared_rows(reader, file)) if index < MEASURED] for file in files]
    check_model(config.model)
    if not files:
        source = "what agents send" if config.mode == "serve" else "stored groups"
        _say(f"The project is valid. It trains on {source}, so there are no prompts to show.")
        return
    from tercet.chat import Chat

    chat = Chat(config, config.model.path)
    plan = f"{tasks.steps} steps of {config.tasks.per_step} tasks x {config.rollout.samples} samples"
    _say(f"{config.model.path}: {'trains on stored groups' if config.mode == 'train' else plan}")
    warnings = [warning for pair in zip(files, rows, strict=True) for warning in _measure(config, chat, *pair)]

    scores = []
    for index, (prompt, row) in enumerate(rows[0][:SCORED]):
        gold = row.get(reader.answer_column)
        reply = _as_reply(chat, "A reply." if gold is None else str(gold))
        scores.append(score := asyncio.run(scorer.score(prompt, row, [reply, _as_reply(chat, "")], TrainerState())))
        if index < SHOWN:
            _show(chat, files[0].locate(index), prompt, reply, "a stand-in" if gold is None else "gold", score)
    if all(score.error for score in scores):
        raise TercetError(f"{files[0].locate(0)}: {scores[0].error}")
    warnings += _judge(config, files[0], scores, has_gold=rows[0][0][1].get(reader.answer_column) is not None)

    print()
    for warning in warnings:
        _say(f"warning: {warning}")
    _say(f"The project is valid{', with the warnings above' if warnings else ''}. Nothing was trained.")


def _measure(config: Config, chat: "Chat", file: TaskFile, rows: list[tuple[Prompt, Row]]) -> list[str]:
    lengths = []
    for index, (prompt, _) in enumerate(rows):
        try:
            lengths.append(len(chat.encode(prompt)))
        except TercetError as error:
            raise TercetError(f"{file.locate(index)}: {error}") from None
    spread = f"{min(lengths)} to {max(lengths)} tokens, median {statistics.median_low(lengths)}"
    measured = "prompts" if len(file) == len(rows) else "the first prompts"
    _say(f"{file.path}: {len(file):,} tasks; {measured} have {spread}")
    context = model_limits(config.model).context
    if context and (tight := sum(length + config.rollout.max_new_tokens > context for length in lengths)):
        return [
            f"{tight} prompts in {file.path} leave less than `rollout.max_new_tokens` of the model's {context:,} "
            "positions. Their replies will end early, and a prompt that leaves no room will be dropped."
        ]
    return []


def _as_reply(chat: "Chat", text: str) -> Sample:
    end = [] if chat.tokenizer.eos_token_id is None else [chat.tokenizer.eos_token_id]
    return Sample(text, chat.tokenizer.encode(text, add_special_tokens=False) + end, "stop")


def _show(chat: "Chat", where: str, prompt: Prompt, reply: Sample, kind: str, score: Scores) -> None:
    _say(f"\n{where}")
    for title, tokens, mask in (("prompt", chat.encode(prompt), 0), (f"reply ({kind})", reply.tokens, 1)):
        _say(f"  {title}: {len(tokens)} tokens, mask {mask}")
        _say(textwrap.indent(chat.decode(tokens, special=True).rstrip("\n"), "    | ", lambda _: True))
    for label, total, parts in zip(("that reply", "an empty reply"), score.totals, score.by_function, strict=True):
        _say(f"  reward for {label}: {total} ({', '.join(f'{name} {value}' for name, value in parts.items())})")


def _judge(config: Config, file: TaskFile, scores: list[Scores], *, has_gold: bool) -> list[str]:
    warnings = [f"{file.locate(index)}: {score.error}" for index, score in enumerate(scores) if score.error][:1]
    if not has_gold:
        return warnings
    for reward in config.rewards:
        pairs = [[each.get(reward.label) for each in score.by_function] for score in scores]
        failing = [
            index for index, (gold, empty) in enumerate(pairs) if _fails(gold, empty) and not scores[index].error
        ]
        if failing and reward.weight > 0:
            warnings.append(
                f"the gold answer fails the reward '{reward.label}' in {len(failing)} of {len(scores)} tasks tried: "
                f"at {file.locate(failing[0])} it gets {pairs[failing[0]][0]}, no more than an empty reply. "
                "Check `tasks.answer` and the reward."
            )
    return warnings


def _fails(gold: float | None, empty: float | None) -> bool:
    return gold is None or gold <= (empty or 0.0)


def _say(text: str) -> None:
    print(printable(text))
