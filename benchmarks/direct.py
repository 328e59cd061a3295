"""Our engine and trainer called in one process: no services, and weights handed over in memory.

As a command, it is a side of the step benchmark: direct.py CONFIG OUT [KEY=VALUE ...]
"""

import asyncio
import json
import sys
import time
from pathlib import Path

import torch

from tercet.chat.renderer import Chat
from tercet.config import Config, load_config
from tercet.data.tasks import TaskReader
from tercet.models.loading import choose_dtype, load_model
from tercet.records.experience import TRAIN_TABLE, Batch, Experience, Group
from tercet.rewards.scoring import EpisodeOutput, Scorer, TrainerState
from tercet_buffer.run.metrics import summarize
from tercet_buffer.run.plans import hyperparameters
from tercet_buffer.run.tasksets import TaskSets
from tercet_explorer.engine.base import Request
from tercet_explorer.engine.torch.prepack import prepack
from tercet_explorer.engine.torch.scheduler import Scheduler, Weights
from tercet_explorer.engine.torch.startup import make_decoder
from tercet_trainer.follower import Rank
from tercet_trainer.leader import Leader


class Direct:
    def __init__(self, config: Config) -> None:
        self._config, self._tasks, self._scorer = config, TaskSets(config), Scorer(config)
        self._reader = TaskReader(config, config.train_sources[0])
        self.chat, self.leader = Chat(config, config.model.path), Leader(config, rank := Rank(config))
        self.learner = rank.learner
        self._sampler = load_model(config, config.model.path, choose_dtype(config)).requires_grad_(False)
        self._decoder, self._scheduler = make_decoder(config, self._sampler), Scheduler()

    def step(self, number: int) -> tuple[Batch, dict[str, float]]:
        started = time.perf_counter()
        batch = Batch(number, self.sample(number), hyperparameters(self._config))
        sampled = time.perf_counter()
        metrics = self.leader.train(batch)
        with torch.no_grad():
            for copy, trained in zip(self._sampler.parameters(), self.learner.policy.model.parameters(), strict=True):
                copy.copy_(trained)
        prepack(self._sampler)
        if self._sampler.device.type == "cuda":
            torch.cuda.synchronize()
        return batch, metrics | {"time/rollout": sampled - started, "time/train": time.perf_counter() - sampled}

    def sample(self, step: int) -> list[Group]:
        scheduler, work = self._scheduler, []
        scheduler.use(Weights(step - 1, self._decoder, {self.chat.tokenizer.eos_token_id}))
        for slot, index in enumerate(self._tasks.train_indices(step)):
            assignment = self._tasks.assignment(TRAIN_TABLE, step, slot, index)
            prompt, row = self._reader.prepare(json.loads(assignment.task_json)["row"])
            how = assignment.sampling
            request = Request(self.chat.encode(prompt), how.samples, how.max_new_tokens, how.temperature, how.seed)
            scheduler.add(request)
            work.append((prompt, row, request))
        while not scheduler.idle:
            scheduler.step()

        groups = []
        for prompt, row, request in work:
            samples = [
                EpisodeOutput(self.chat.decode(r.tokens), r.tokens, r.finish_reason or "") for r in request.replies
            ]
            rewards = asyncio.run(self._scorer.score(prompt, row, samples, TrainerState())).totals
            start = len(request.prompt)
            experiences = [
                Experience([*request.prompt, *reply.tokens], None, reply.logprobs, prompt_length=start, reward=reward)
                for reply, reward in zip(request.replies, rewards, strict=True)
            ]
            groups.append(Group(experiences))
        return groups


def main(config: Config, out: Path) -> None:
    direct = Direct(config)
    for number in range(1, (config.steps or 1) + 1):
        batch, metrics = direct.step(number)
        with (out / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(metrics | summarize("rollout", (), batch.groups, ())) + "\n")


if __name__ == "__main__":
    main(load_config(Path(sys.argv[1]), sys.argv[3:]), Path(sys.argv[2]))
