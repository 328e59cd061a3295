"""One training step: from a batch to new weights."""

import logging
import math
from collections.abc import Mapping

import numpy as np
import torch

from tercet.config import Config
from tercet.experience import Batch, Experience
from tercet.models.attention import use_fast_path
from tercet.models.loading import Model, choose_dtype
from tercet_trainer import grpo
from tercet_trainer.logprobs import score
from tercet_trainer.optimizer import MasterOptimizer
from tercet_trainer.packing import pack

log = logging.getLogger(__name__)

Advantages = dict[Experience, float]


class Learner:
    """Takes a float32 model."""

    def __init__(self, config: Config, model: Model) -> None:
        self.model = model
        self.fast = use_fast_path(model)
        self.optimizer = MasterOptimizer(model, choose_dtype(config))
        self._micro_batch_tokens = config.optimizer.micro_batch_tokens

    def step(self, batch: Batch) -> dict[str, float]:
        """A batch with nothing scored changes nothing."""
        metrics = self.backward(batch)
        if metrics["actor/tokens"]:
            metrics["actor/lr"] = batch.hyperparameters["lr"]
            if math.isfinite(norm := self.optimizer.step(batch.hyperparameters)):
                metrics["actor/grad_norm"] = norm
            else:
                log.warning("Step %d changed nothing: its gradient is not finite.", batch.number)
                metrics["actor/discarded"] = 1
        return metrics

    def backward(self, batch: Batch) -> dict[str, float]:
        """Accumulate the gradient of the mean loss over all scored tokens."""
        scored: list[Advantages] = []
        for group in batch.groups:
            by_episode = grpo.advantages(group)
            members = zip(group.experiences, group.episodes(), strict=True)
            if found := {each: by_episode[n] for each, n in members if n in by_episode and each.mask.any()}:
                scored.append(found)
        # Counted before anything is skipped, so that skipping changes the time and not the gradient.
        tokens = sum(int(experience.mask.sum()) for group in scored for experience in group)
        if not tokens:
            return {"actor/tokens": 0, "actor/loss": 0.0}
        with_signal = [group for group in scored if any(group.values())]
        with torch.set_grad_enabled(bool(with_signal)):
            # With nothing to learn, one group is still scored, to measure the gap to the sampler.
            metrics = self._run(with_signal or scored[:1], tokens, batch.hyperparameters)
        return metrics | {"actor/tokens": tokens, "actor/skipped_groups": len(batch.groups) - len(with_signal)}

    def _run(self, groups: list[Advantages], tokens: int, hyperparameters: Mapping[str, float]) -> dict[str, float]:
        advantage_of = {experience: value for group in groups for experience, value in group.items()}
        sums = torch.zeros(3, device=self.model.device)
        computed = 0
        for micro in pack([list(group) for group in groups], self._micro_batch_tokens):
            logprobs, entropies = score(self.model, micro, fast=self.fast)
            columns = np.concatenate([_per_token(each, advantage_of[each]) for each in micro.experiences], axis=1)
            sampler, advantage = torch.tensor(columns, dtype=torch.float32, device=self.model.device)
            sampler = torch.where(sampler.isnan(), logprobs.detach(), sampler)  # unknown counts as on-policy
            loss = grpo.token_losses(logprobs, sampler, advantage, hyperparameters["importance_cap"]).sum() / tokens
            if loss.requires_grad:
                loss.backward()
            sums += torch.stack([loss, (logprobs - sampler).abs().sum(), entropies.sum()]).detach()
            computed += len(logprobs)
        total, gap, entropy = sums.tolist()
        return {"actor/loss": total, "actor/logprob_gap": gap / computed, "actor/entropy": entropy / computed}


def _per_token(experience: Experience, advantage: float) -> np.ndarray:
    """[2, loss tokens]: the sampler's log-probabilities, NaN if it gave none, and the advantage."""
    logprobs = np.full(len(experience.mask), np.nan) if experience.logprobs is None else experience.logprobs
    sampler = logprobs[experience.mask == 1]
    return np.stack([sampler, np.full_like(sampler, advantage)])
