"""The torch engine against vLLM's CPU server, in alternating rounds: 8 prompts x 8 samples x 64 tokens.

Both get token ids, and return ids and log-probabilities. vLLM gets one request, which is not streamed.
"""

import argparse
import asyncio
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import aiohttp

from step_project import HERE, prepare
from tercet.config import Config, load_config
from tercet.launch.machine import allocator_environment, free_ports
from tercet.threads import spin_briefly
from tercet_explorer.engine.base import Engine, Request
from tercet_explorer.engine.pool import make_engine
from tercet_explorer.engine.vllm.process import command

PROMPTS, PROMPT_TOKENS, SAMPLES, NEW_TOKENS = 8, 100, 8, 64
TARGET = 1.78


@contextmanager
def vllm(config: Config) -> Iterator[str]:
    """With both cores, and Intel's OpenMP, as its guide advises."""
    arguments, environment = command(config, 0, config.model.path, port := next(free_ports()))
    environment |= {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": f"0-{(os.cpu_count() or 1) - 1}"}
    if (openmp := Path(arguments[0]).parent.parent / "lib/libiomp5.so").exists():
        environment["LD_PRELOAD"] = f"{os.environ.get('LD_PRELOAD', '')} {openmp}"
    with subprocess.Popen(arguments, env=os.environ | environment, stdout=sys.stderr, start_new_session=True) as server:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(server.pid, signal.SIGKILL)


async def theirs(session: aiohttp.ClientSession, prompts: list[list[int]]) -> int:
    body = {"prompt": prompts, "n": SAMPLES, "max_tokens": NEW_TOKENS, "logprobs": 0, "ignore_eos": True}
    async with session.post(
        "/v1/completions", json=body | {"return_token_ids": True, "return_tokens_as_token_ids": True}
    ) as response:
        return sum(len(choice["token_ids"]) for choice in (await response.json())["choices"])


async def ours(engine: Engine, prompts: list[list[int]]) -> int:
    requests = [Request(prompt, SAMPLES, NEW_TOKENS, 1.0, seed) for seed, prompt in enumerate(prompts)]
    await asyncio.gather(*map(engine.generate, requests))
    return sum(len(reply.tokens) for request in requests for reply in request.replies)


async def compare(config: Config, url: str, rounds: int) -> float:
    engine, numbers, ratios = make_engine(config), random.Random(0), []
    running = asyncio.create_task(engine.run())
    await engine.load(None, 0, [])
    async with aiohttp.ClientSession(url) as session:
        async with asyncio.timeout(900):
            while True:
                try:
                    (await session.get("/health")).close()
                    break
                except aiohttp.ClientError:
                    await asyncio.sleep(1)
        for number in range(rounds + 1):
            prompts, rates = [numbers.choices(range(100, 20_000), k=PROMPT_TOKENS) for _ in range(PROMPTS)], []
            for work in (theirs(session, prompts), ours(engine, prompts)):
                await asyncio.sleep(2)  # for the other side's threads to stop spinning
                started = time.perf_counter()
                rates.append(await work / (time.perf_counter() - started))
            print(
                f"{f'round {number}' if number else 'warm-up'}: vLLM {rates[0]:.0f} tokens/s, ours {rates[1]:.0f}",
                flush=True,
            )
            ratios.append(rates[1] / rates[0])
    running.cancel()
    return statistics.median(ratios[1:])


def main() -> None:
    if allocator := allocator_environment():
        spin_briefly()
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | allocator)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--python", default=HERE.parent / ".vllm/bin/python", help="one that has vLLM")
    parser.add_argument("--compiled", action="store_true", help="leave out --enforce-eager")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder), 1)
        flags = "[]" if arguments.compiled else "[--enforce-eager]"
        overrides = [
            f"rollout.vllm.python={arguments.python}",
            f"rollout.vllm.args={flags}",
            "rollout.vllm.context=512",
        ]
        config = load_config(Path(folder) / "config.yaml", overrides)
        with vllm(config) as url:
            ratio = asyncio.run(compare(config, url, arguments.rounds))
    print(f"The torch engine samples {ratio:.2f} times as fast (target: {TARGET:g}).")
    sys.exit(ratio < TARGET)


if __name__ == "__main__":
    main()
