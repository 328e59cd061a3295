"""What `tercet run` shows: a line for each step, and on a terminal a live bar below them."""

import re
import shlex
import statistics
from collections import deque
from typing import Any, Self

from rich import progress
from rich.console import Console

from tercet import run_folder
from tercet.config import Config
from tercet.config.base import MAX_STEPS
from tercet.records.metrics_file import read_lines
from tercet.tools.diagnosis import WINDOW, diagnose
from tercet.v1.buffer_pb2 import GetStatusResponse

Figures = dict[str, Any]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text from a user or a model must not steer the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


class Progress:
    def __init__(self, config: Config, steps: int, trained: int) -> None:
        self._config, self._steps, self._resumed_at = config, steps, trained
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.BarColumn(20),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task(
            "starting the services", total=steps if steps < MAX_STEPS else None, completed=trained
        )
        self._read_to_byte = 0
        self._shown = trained or -1
        self._step_seconds: deque[float] = deque(maxlen=10)
        self._lines: list[Figures] = []  # the first and the latest
        self._warned: set[str] = set()

    def __enter__(self) -> Self:
        model, run_dir = self._config.model.path, self._config.run_dir
        length = f"for {self._steps} steps" if self._steps < MAX_STEPS else "until the data ends"
        if self._config.mode == "eval":
            self.say("Evaluating.")
        elif self._config.mode == "serve":
            self.say(f"Serving {model} from {run_dir}, after {self._resumed_at} steps of training. Ctrl-C stops.")
        elif self._resumed_at:
            self.say(f"Resuming {run_dir} after step {self._resumed_at}{self._of_steps(' of ')}.")
        else:
            self.say(f"{'Sampling' if self._config.mode == 'explore' else 'Training'} {model} {length} in {run_dir}.")
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def say(self, text: str, style: str | None = None) -> None:
        self._console.print(printable(text), style=style)

    def warn(self, text: str, kind: str = "") -> None:
        """Once for each kind, or else for each text."""
        if (kind or text) not in self._warned:
            self._warned.add(kind or text)
            self.say(f"warning: {text}", style="yellow")

    def update(self, status: GetStatusResponse) -> None:
        self._bar.update(self._task, completed=status.step, description=printable(status.detail))
        figures, self._read_to_byte = read_lines(self._config.run_dir, self._read_to_byte)
        for line in figures:
            if line["step"] > self._shown:
                self._shown = line["step"]
                self._show(line)
        lines = self._lines + figures
        self._lines = lines[: WINDOW + 1] + lines[WINDOW + 1 :][-WINDOW:]
        for kind, text in diagnose(self._config, self._lines).items() if figures else ():
            self.warn(text, kind)

    def summarize(self, status: GetStatusResponse) -> None:
        scores = [line["eval/reward"] for line in read_lines(self._config.run_dir)[0] if "eval/reward" in line]
        if status.drops:
            self.say(f"Dropped tasks: {', '.join(f'{n} ({reason})' for reason, n in sorted(status.drops.items()))}.")
        if len(scores) > 1:
            self.say(f"Held-out reward: {scores[0]:.3f} before, {scores[-1]:.3f} after.", style="bold")
        if self._config.mode == "explore":
            self.say(f"The groups are stored in {self._config.run_dir}. Run again with mode=train to learn from them.")
        elif self._config.trains:
            self.say(self._where_the_model_is())

    def _where_the_model_is(self) -> str:
        run_dir = self._config.run_dir
        final = run_dir / run_folder.FINAL
        if final.is_dir():
            return f"The trained model is in {final}"
        return f"{final} is gone. To write it again: {shlex.join(['tercet', 'export', str(run_dir), str(final)])}"

    def _of_steps(self, separator: str) -> str:
        return f"{separator}{self._steps}" if self._steps < MAX_STEPS else ""

    def _show(self, line: Figures) -> None:
        step = f"step {line['step']:>{len(self._of_steps(''))}}{self._of_steps('/')}"
        if seconds := line.get("time/step"):
            self._step_seconds.append(seconds)
            left = statistics.median(self._step_seconds) * (self._steps - line["step"])
            speed = f"{(line.get('rollout/tokens') or line.get('actor/tokens', 0)) / seconds:,.0f} tokens/s"
            ending = f"  {_duration(left)} left" if self._steps < MAX_STEPS else ""
            if self._config.mode == "serve":  # whose steps come when agents commit
                speed, ending = f"episodes {line.get('rollout/samples', 0)}", ""
            learned = _scores(line, "rollout") if self._config.algorithm.uses_rewards else _losses(line)
            self.say(f"{step}  {learned}  {speed}{ending}")
        if "eval/samples" in line and self._config.mode != "eval":
            self.say(f"{step}  held-out {_scores(line, 'eval')}", style="cyan")


def _scores(line: Figures, prefix: str) -> str:
    reward, truncated = line.get(f"{prefix}/reward"), line.get(f"{prefix}/truncated", 0)
    text = f"reward {'none' if reward is None else f'{reward:.3f}'}  cut short {truncated:4.0%}"
    return text + "".join(f"  {n} {what}" for what in ("unscored", "dropped") if (n := line.get(f"{prefix}/{what}")))


def _losses(line: Figures) -> str:
    names = {"actor/loss": "loss", "actor/accuracy": "accuracy", "rollout/reward": "reward"}
    text = "  ".join(f"{name} {line[key]:.3f}" for key, name in names.items() if key in line)
    return text + (f"  {dropped} dropped" if (dropped := line.get("rollout/dropped")) else "")


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
