"""An agent that knows only OpenAI's client. It asks for sums, says how good each reply was, and gets better ones."""

import argparse
import os
import random
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from openai import OpenAI

TASKS, TRIES = 4, 8
LARGEST = 12  # with larger numbers, a round's reward says more about its four sums than about the model


def episode(client: OpenAI, a: int, b: int) -> float:
    reply = client.chat.completions.create(
        model="any", messages=[{"role": "user", "content": f"What is {a} + {b}?"}], max_tokens=16
    )
    choice = reply.choices[0]
    numbers = re.findall(r"\d+", choice.message.content or "")
    reward = float(choice.finish_reason == "stop" and numbers[-1:] == [str(a + b)])
    # Tries with the same task_id are compared with each other.
    client.post("/feedback", cast_to=object, body={"reward": reward, "msg_ids": [reply.id], "task_id": f"{a}+{b}"})
    return reward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base-url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0, help="chooses the sums")
    arguments = parser.parse_args()
    client = OpenAI(base_url=arguments.base_url, api_key=os.environ.get("TERCET_TOKEN") or "none", max_retries=8)

    numbers = random.Random(arguments.seed)
    with ThreadPoolExecutor(TASKS * TRIES) as pool:
        for number in range(1, arguments.rounds + 1):
            sums = [(numbers.randint(1, LARGEST), numbers.randint(1, LARGEST)) for _ in range(TASKS)] * TRIES
            reward = statistics.fmean(pool.map(lambda pair: episode(client, *pair), sums))
            print(f"round {number:2}  reward {reward:.2f}  {'#' * round(40 * reward)}", flush=True)
            step = client.post("/commit", cast_to=dict[str, object])["explore_step_num"]
            # Not needed, since the server answers while it trains. Waiting makes each round use what the last taught.
            while client.get("/metrics", cast_to=dict[str, object])["rollout/model_0/model_version"] != step:
                time.sleep(0.2)


if __name__ == "__main__":
    main()
