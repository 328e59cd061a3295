"""How well slow user code overlaps: 512 episodes whose plain `step()` sleeps for a long-tailed time near a second.

The time is from the first environment's creation to the end of the last step. It is compared with the least time that
the limit on concurrent calls allows.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from tercet.config import load_config
from tiny_project import write_project

TARGET, TASKS, SAMPLES = 1.5, 64, 8
GAME = """
import random, time, uuid

class Game:
    def __init__(self, task):
        self.name, self.turn = uuid.uuid4().hex, 0
        self.note(0)
    def reset(self):
        return "go"
    def step(self, reply):
        seconds = random.lognormvariate(-0.18, 0.6)  # a mean of 1 s, and one in fifty over 2.8 s
        time.sleep(seconds)
        self.turn += 1
        self.note(seconds)
        return "on", random.random(), self.turn == TURNS
    def note(self, seconds):
        with open("calls", "a") as calls:
            calls.write(f"{self.name} {seconds} {time.time()}\\n")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    overrides = ["steps=1", "eval=null", "rewards=[]", f"tasks.per_step={TASKS}", f"rollout.samples={SAMPLES}"]
    overrides += ["rollout.workflow=environment", "rollout.workflow_args.environment=game.py:Game"]
    overrides += ["rollout.max_new_tokens=2", "model.chat_template=chat.jinja", *arguments.overrides]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_project(folder)
        (folder / "tasks.jsonl").write_text('{"prompt": "play"}\n' * TASKS)
        (folder / "game.py").write_text(GAME.replace("TURNS", str(arguments.turns)))
        (folder / "chat.jinja").write_text("{% for message in messages %}{{ message.content }}</s>{% endfor %}")
        config = load_config(folder / "config.yaml", overrides)
        command = [sys.executable, "-m", "tercet", "run", "config.yaml", *overrides]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        calls = [line.split() for line in (folder / "calls").read_text().splitlines()]

    slept: defaultdict[str, float] = defaultdict(float)
    for episode, seconds, _ in calls:
        slept[episode] += float(seconds)
    moments = [float(moment) for *_, moment in calls]
    limit = config.workers * config.rollout.max_concurrent_calls
    least_s = max(sum(slept.values()) / limit, *slept.values())
    taken_s = max(moments) - min(moments)
    repeated = len(calls) - TASKS * SAMPLES * (arguments.turns + 1)
    print(f"{len(slept)} episodes slept for {sum(slept.values()):.0f} s in all, and {repeated} calls were repeated.")
    print(f"They took {taken_s:.1f} s, and {limit} calls at once allow {least_s:.1f} s.")
    print(f"That is {taken_s / least_s:.2f} times as long (target: at most {TARGET}).")
    sys.exit(taken_s / least_s > TARGET or repeated != 0)


if __name__ == "__main__":
    main()
