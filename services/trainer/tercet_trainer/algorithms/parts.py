"""The functions that a config's algorithm names. Losses and KL estimators work on a whole micro-batch at once."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tercet.config.algorithm import AlgorithmConfig
from tercet.errors import TercetError
from tercet.usercode import USER_ERRORS, describe_failure, load_function
from tercet_trainer.algorithms import advantages, aggregations, kl, losses
from tercet_trainer.algorithms.losses import Tokens
from tercet_trainer.algorithms.sequences import Sequences

Part = Callable[..., Any]
Loss = Callable[[Tokens, AlgorithmConfig], Tensor]
Estimator = Callable[[Tensor, Tensor, Sequences], Tensor]  # from log-probabilities and the reference's


class Parts:
    def __init__(self, settings: AlgorithmConfig) -> None:
        compares = settings.compares or ":" in settings.advantage
        self.compare = _find(settings, "advantage", advantages) if compares else None
        self.loss = _loss(settings)
        self.aggregation = _find(settings, "aggregation", aggregations)
        self.kl_loss = _estimator(settings, "kl_loss_estimator")
        self.kl_penalty = _estimator(settings, "kl_penalty_estimator")


def _loss(settings: AlgorithmConfig) -> Loss:
    function = _find(settings, "loss", losses)
    if ":" not in settings.loss:
        return function

    def users_loss(tokens: Tokens, settings: AlgorithmConfig) -> Tensor:
        return _by_sequence(function, tokens.sequences, [tokens.logprobs, tokens.old, tokens.advantages], settings)

    return users_loss


def _estimator(settings: AlgorithmConfig, key: str) -> Estimator:
    function, is_users = _find(settings, key, kl), ":" in getattr(settings, key)

    def estimate(logprobs: Tensor, reference: Tensor, sequences: Sequences) -> Tensor:
        if is_users:
            return _by_sequence(function, sequences, [logprobs, reference])
        estimates: Tensor = function(logprobs, reference)
        return estimates

    return estimate


def _by_sequence(function: Part, sequences: Sequences, tensors: list[Tensor], *more: object) -> Tensor:
    """Call a user's function, which is written for one sequence, on each of a micro-batch's."""
    parts = zip(*(tensor.split(sequences.lengths) for tensor in tensors), strict=True)
    return torch.cat([function(*own, *more) for own in parts])


def _find(settings: AlgorithmConfig, key: str, built_in: ModuleType) -> Part:
    name = getattr(settings, key)
    if ":" not in name:
        found: Part = getattr(built_in, name)
        return found
    function = load_function(name, f"algorithm.{key}")

    def checked(*arguments: Any) -> Any:
        """A restart would only fail in the same way, so this ends the run."""
        try:
            result = function(*arguments)
            if len(result) != len(arguments[0]):
                raise ValueError(f"it returned {len(result)} values for {len(arguments[0])}")
        except torch.OutOfMemoryError:
            raise  # the micro-batch is at fault, and is halved
        except USER_ERRORS as error:
            raise TercetError(f"algorithm.{key} failed:\n{describe_failure(error)}") from None
        return result

    return checked
