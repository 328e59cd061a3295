"""Train and sample every language model of the installed transformers at a tiny size, against plain transformers.

Each model gets one verdict:

  fast     It takes the fast path, and its log-probabilities and gradients are those of plain transformers.
  plain    The same, on the plain path.
  refused  Tercet says why it cannot train the model.
  FAULT    Anything else: other numbers, or another error.
  unbuilt  No small version of it runs in plain transformers, so there is no verdict.

A model with a vision tower is tried on text. An encoder such as BERT is tried twice: as it is, and as `NAME+decoder`.
"""

import argparse
import asyncio
import gc
import logging
import multiprocessing
import os
import resource
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

from models_tiny import WINDOW, CannotBuildError, build
from tercet.config import Config
from tercet.errors import TercetError, first_line
from tercet.models.shape import shape_of
from tercet.models.source import check_start
from tercet.records.experience import Batch, Experience, Group
from tercet_buffer.run.plans import hyperparameters
from tercet_explorer.engine.base import Request
from tercet_explorer.engine.pool import make_engine
from tercet_trainer.learner import Learner
from tercet_trainer.policy import load_base

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
WITH_IMAGES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
AS_DECODER = "+decoder"

PROMPT_TOKENS = 8 * WINDOW + 3  # also past the 64 tokens in a chunk of Gated DeltaNet
REPLY_TOKENS = WINDOW + 2
LOGPROB_TOLERANCE = 1e-3
GRADIENT_TOLERANCE = 2e-3  # of the gradient's norm
CPU_SECONDS = 30
WALL_SECONDS = 180
MOST_MEMORY = 3 << 30  # resident bytes
POLL_SECONDS = 0.1


class Verdict(NamedTuple):
    kind: str
    detail: str = ""


class MismatchError(Exception):
    """Tercet's numbers are not those of plain transformers."""


class Warnings(logging.Handler):
    """Keeps Tercet's warnings, which say why a model takes the plain path."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def all_names() -> list[str]:
    encoders = CAUSAL.keys() & modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.keys()
    return sorted({*CAUSAL, *WITH_IMAGES, *(name + AS_DECODER for name in encoders)})


def judge(name: str, *, with_traceback: bool = False) -> Verdict:
    """Build one model, and take it through a check, a training step and the engine."""
    model_type = name.removesuffix(AS_DECODER)
    auto = transformers.AutoModelForImageTextToText if model_type in WITH_IMAGES else transformers.AutoModelForCausalLM
    said = Warnings()
    logging.getLogger("tercet").handlers = [said]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        try:
            reference = save_reference(model_type, auto, folder / "model", is_decoder=name.endswith(AS_DECODER))
        except CannotBuildError as error:
            return Verdict("unbuilt", str(error))
        try:
            config = config_for(folder)
            check_start(config)
            shape_of(config, config.model.path)
            is_fast = check_training(config, reference, folder / "version")
            asyncio.run(check_sampling(config, reference, folder / "version"))
        except TercetError as error:
            return Verdict("refused", str(error).replace(temporary, ""))
        except Exception as error:
            if with_traceback:
                print(f"{name}: {traceback.format_exc()}", file=sys.stderr, flush=True)
            return Verdict("FAULT", f"{type(error).__name__}: {first_line(error)}")
    reasons = dict.fromkeys(message.rpartition("slower: ")[2] for message in said.messages)
    return Verdict("fast" if is_fast else "plain", " ".join(reasons))


def save_reference(model_type: str, auto: Any, folder: Path, *, is_decoder: bool) -> Any:
    """Save a tiny model, and return it as plain transformers loads it."""
    model = build(model_type, auto, **{"is_decoder": True} if is_decoder else {})
    try:
        model.save_pretrained(folder)
        return auto.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32).eval()
    except Exception as error:
        raise CannotBuildError(f"it cannot be saved and loaded: {first_line(error)}") from None


def config_for(folder: Path) -> Config:
    settings = {
        "run_dir": str(folder / "run"),
        "steps": 1,
        "model": {"path": str(folder / "model"), "device": "cpu", "dtype": "float32"},
        "tasks": {"path": __file__},  # never read
        "rewards": [{"fn": "never.py:called"}],
        "rollout": {"max_sequences": 4},
        "algorithm": {"advantage": "centered", "sampler_correction": False},
    }
    return Config.model_validate(settings)


def logprobs_of(model: Any, prompt: list[int], reply: list[int]) -> Tensor:
    """The reply's log-probabilities in the model's own forward pass."""
    logits = model(input_ids=torch.tensor([prompt + reply[:-1]]), use_cache=False).logits[0, -len(reply) :]
    chosen: Tensor = logits.float().log_softmax(-1)[range(len(reply)), reply]
    return chosen


def random_tokens(count: int, seed: int) -> list[int]:
    tokens: list[int] = np.random.default_rng(seed).integers(20, 100, count).tolist()
    return tokens


def check_training(config: Config, reference: Any, version: Path) -> bool:
    """Compare a step's gradient on two replies to one prompt, and write a version. True if it took the fast path."""
    learner = Learner(config, load_base(config))
    prompt, experiences = random_tokens(PROMPT_TOKENS, seed=0), []
    for episode, reward in enumerate((1.0, -1.0)):
        reply = random_tokens(REPLY_TOKENS, seed=episode + 1)
        logprobs = logprobs_of(reference, prompt, reply)
        (-reward * logprobs.sum() / (2 * REPLY_TOKENS)).backward()
        sampled = np.pad(logprobs.detach().numpy(), (len(prompt), 0))
        experiences.append(
            Experience(prompt + reply, prompt_length=len(prompt), logprobs=sampled, reward=reward, episode=episode)
        )
    metrics: dict[str, float] = {}
    list(learner.gradients(Batch(1, [Group(experiences)], hyperparameters(config)), metrics))
    if not metrics["actor/logprob_gap"] < LOGPROB_TOLERANCE:
        raise MismatchError(f"the trainer's log-probabilities are off by {metrics['actor/logprob_gap']:.1e}")
    found, expected = gradient_of(learner.policy.model), gradient_of(reference)
    error = (found - expected).norm() / expected.norm()
    if not error < GRADIENT_TOLERANCE:
        raise MismatchError(f"the gradient is off by {error:.1e} of its norm")
    learner.policy.saved.write(version)
    return learner.policy.scorer.fast


def gradient_of(model: Any) -> Tensor:
    parts = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in model.parameters()]
    return torch.cat([part.flatten() for part in parts])


async def check_sampling(config: Config, reference: Any, version: Path) -> None:
    """Compare the log-probabilities of two replies, from an engine that has loaded a version and then been refilled."""
    engine = make_engine(config)
    running = asyncio.create_task(engine.run())
    request = Request(random_tokens(PROMPT_TOKENS, seed=3), 2, REPLY_TOKENS, temperature=1.0, seed=0)

    async def sample() -> None:
        for number in range(2):
            await engine.load(version, number, [2])
        await engine.generate(request)

    ended, _ = await asyncio.wait([running, asyncio.create_task(sample())], return_when=asyncio.FIRST_COMPLETED)
    for task in ended:
        task.result()
    running.cancel()
    for reply in request.replies:
        with torch.no_grad():
            gap = (logprobs_of(reference, list(request.prompt), reply.tokens) - torch.tensor(reply.logprobs)).abs()
        if not gap.max() < LOGPROB_TOLERANCE:
            raise MismatchError(f"the engine's log-probabilities are off by {gap.max():.1e}")


def judge_in_a_fork(name: str, *, with_traceback: bool) -> Verdict:
    """Judge a model within limits on time and memory. Nothing that it does stays in this process."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def work() -> None:
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        sender.send(judge(name, with_traceback=with_traceback))

    fork = context.Process(target=work)
    fork.start()
    sender.close()
    try:
        for _ in range(int(WALL_SECONDS / POLL_SECONDS)):
            if receiver.poll(POLL_SECONDS):
                verdict: Verdict = receiver.recv()
                return verdict
            if psutil.Process(fork.pid).memory_info().rss > MOST_MEMORY:
                return Verdict("FAULT", "it takes too much memory")
        return Verdict("FAULT", "it hangs")
    except EOFError:
        return Verdict("FAULT", "its process died, or ran out of time")
    finally:
        fork.kill()
        fork.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="types of models, such as qwen3_5; all by default")
    parser.add_argument("--tracebacks", action="store_true", help="show where each fault arose")
    arguments = parser.parse_args()
    if unknown := set(arguments.names).difference(all_names()):
        parser.error(f"transformers has no such language model: {', '.join(sorted(unknown))}")
    os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    torch.set_num_threads(1)  # a fork cannot use its parent's pool of threads
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()

    first = judge("llama", with_traceback=True)  # in this process, so that the forks have nothing left to import
    if first.kind != "fast":
        sys.exit(f"The sweep does not work even for Llama: {first.detail}")
    gc.freeze()  # or each fork would copy the pages that a collection visits
    counts: Counter[str] = Counter()
    for name in arguments.names or all_names():
        verdict = judge_in_a_fork(name, with_traceback=arguments.tracebacks)
        counts[verdict.kind] += 1
        print(f"{name:32} {verdict.kind:8} {verdict.detail[:200]}", flush=True)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{n} {kind}" for kind, n in counts.most_common()))
    sys.exit(counts["FAULT"] > 0)


if __name__ == "__main__":
    main()
