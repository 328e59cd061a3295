"""How a step's time and memory grow at ten times the prompt length, and at ten times the batch."""

import argparse
import statistics
import tempfile
from pathlib import Path

from step import Round, run_round
from step_project import ON_CPU, SAMPLES, Work, prepare

SIZES = {
    "base": Work(2, ON_CPU.prompt_tokens, ON_CPU.new_tokens),
    "prompt x 10": Work(2, 10 * ON_CPU.prompt_tokens, ON_CPU.new_tokens),
    "batch x 10": Work(20, ON_CPU.prompt_tokens, ON_CPU.new_tokens),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds: dict[str, list[Round]] = {name: [] for name in SIZES}
    for _ in range(parser.parse_args().rounds):
        for name, size in SIZES.items():
            with tempfile.TemporaryDirectory() as folder:
                prepare(Path(folder), 2, size)
                rounds[name].append(run_round("Tercet", Path(folder), []))
    tokens = {name: size.prompts * (size.prompt_tokens + SAMPLES * size.new_tokens) for name, size in SIZES.items()}
    for name, results in rounds.items():
        pairs = list(zip(results, rounds["base"], strict=True))
        slower = statistics.median(result.step_seconds[0] / base.step_seconds[0] for result, base in pairs)
        seconds, peak = (
            statistics.median(result.step_seconds[0] for result in results),
            max(result.peak_gb for result in results),
        )
        print(
            f"{name}: {tokens[name] / tokens['base']:.1f} x the tokens, "
            f"{slower:.1f} x the time ({seconds:.1f} s), {peak:.1f} GB"
        )


if __name__ == "__main__":
    main()
