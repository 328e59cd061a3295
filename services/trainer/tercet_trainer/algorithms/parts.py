"""The functions that a config's algorithm names."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from tercet.config.algorithm import AlgorithmConfig
from tercet.errors import TercetError
from tercet.usercode import USER_ERRORS, describe_failure, load_function
from tercet_trainer.algorithms import advantages, aggregations, kl, losses

Part = Callable[..., Any]


class Parts:
    def __init__(self, settings: AlgorithmConfig) -> None:
        compares = settings.compares or ":" in settings.advantage
        self.compare = _find(settings, "advantage", advantages) if compares else None
        self.loss = _find(settings, "loss", losses)
        self.aggregation = _find(settings, "aggregation", aggregations)
        self.kl_loss = _find(settings, "kl_loss_estimator", kl)
        self.kl_penalty = _find(settings, "kl_penalty_estimator", kl)


def _find(settings: AlgorithmConfig, key: str, built_in: ModuleType) -> Part:
    if ":" not in (name := getattr(settings, key)):
        found: Part = getattr(built_in, name)
        return found
    function = load_function(name, f"algorithm.{key}")

    def checked(*arguments: Any) -> Any:
        """A restart would only fail in the same way, so this ends the run."""
        try:
            result = function(*arguments)
            if len(result) != len(arguments[0]):
                raise ValueError(f"it returned {len(result)} values for {len(arguments[0])}")
        except USER_ERRORS as error:
            raise TercetError(f"algorithm.{key} failed:\n{describe_failure(error)}") from None
        return result

    return checked
