"""What shared prefixes save, through `tercet run` on SmolLM2-135M: an agent's turns, and a long system prompt."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from step_project import HERE, MODEL

FEW_TURNS, MANY_TURNS = 3, 30
MOST_PREFILLED, MOST_TIME = 1.2, 15.0
TASKS, SAMPLES, SYSTEM_SENTENCES = 8, 8, 200  # ten tokens each

WORKFLOW = """
async def converse(task, model):
    async def play(episode):
        messages = task.messages
        for turn in range(task.row["turns"]):
            reply = await episode.chat(messages)
            messages = [*messages, reply, {"role": "user", "content": f"Go on, and describe day {turn + 2} at length."}]
        episode.reward = 0.0

    return await model.play(play)
"""


def run(tasks: list[dict[str, Any]], settings: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """A run's lines of metrics, and its experiences."""
    with tempfile.TemporaryDirectory() as name:
        folder, tercet = Path(name), [sys.executable, "-m", "tercet"]
        (folder / "flow.py").write_text(WORKFLOW)
        (folder / "tasks.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
        (folder / "config.yaml").write_text(json.dumps({"run_dir": "run", "model": {"path": MODEL}, **settings}))
        subprocess.run([*tercet, "run", folder / "config.yaml"], check=True, stdout=subprocess.DEVNULL)
        dumped = subprocess.check_output([*tercet, "dump", folder / "run"], text=True)
        metrics = (folder / "run" / "metrics.jsonl").read_text()
    return [json.loads(line) for line in metrics.splitlines()], [json.loads(line) for line in dumped.splitlines()]


def turns_are_cheap(rounds: int) -> bool:
    """Each step is one episode. Short and long ones alternate, after one of warm-up."""
    lengths = [FEW_TURNS, *[FEW_TURNS, MANY_TURNS] * rounds]
    tasks = [
        {"prompt": f"{number}. Describe day 1 of a long voyage.", "turns": turns}
        for number, turns in enumerate(lengths)
    ]
    settings = {
        "algorithm": {"name": "reinforce_pp", "kl_penalty": 0},
        "tasks": {"path": "tasks.jsonl", "per_step": 1, "shuffle": False},
        "rollout": {"workflow": "flow.py:converse", "samples": 1, "max_new_tokens": 24},
    }
    lines, experiences = run(tasks, settings)
    short, long = lines[1::2], lines[2::2]
    final_length = max(
        len(experience["tokens"]) for experience in experiences if experience["step"] == long[-1]["step"]
    )
    prefilled = long[-1]["rollout/prefilled_tokens"] / final_length
    times = statistics.median(many["time/rollout"] / few["time/rollout"] for few, many in zip(short, long, strict=True))
    print(
        f"{MANY_TURNS} turns prefill {prefilled:.2f} of their {final_length} tokens (target: at most {MOST_PREFILLED})."
    )
    print(f"They take {times:.1f} times as long as {FEW_TURNS} turns (target: at most {MOST_TIME:g}).")
    return bool(prefilled <= MOST_PREFILLED and times <= MOST_TIME)


def system_prompt_is_shared() -> bool:
    system = "Answer each of the questions with very great care. " * SYSTEM_SENTENCES
    tasks = [{"prompt": f"{number} pears and 3 figs are how many fruits?"} for number in range(TASKS)]
    settings = {
        "tasks": {"path": "tasks.jsonl", "per_step": TASKS, "system": system},
        "rewards": [f"{HERE / 'step_reward.py'}:spread"],
        "rollout": {"samples": SAMPLES, "max_new_tokens": 16},
    }
    (line,), experiences = run(tasks, settings)
    sequences = [experience["tokens"] for experience in experiences]
    shared = next(place for place, tokens in enumerate(zip(*sequences, strict=False)) if len(set(tokens)) > 1)
    own = sum(len(tokens) - shared for tokens in sequences)
    most = shared * line["actor/micro_batches"] + own
    print(
        f"{len(sequences)} sequences of {sum(map(len, sequences))} tokens in all share the first {shared}. "
        f"The engine prefilled {line['rollout/prefilled_tokens']:.0f}. The trainer computed "
        f"{line['actor/computed_tokens']:.0f} in {line['actor/micro_batches']:.0f} micro-batches "
        f"(target: at most {most:.0f})."
    )
    return bool(line["actor/computed_tokens"] <= most)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    results = [turns_are_cheap(parser.parse_args().rounds), system_prompt_is_shared()]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
