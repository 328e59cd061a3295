"""Which experts a mixture of experts chose for each token, as one small number that sampler and trainer compare.

Rounding can tip a router the other way, after which the two compute with different weights. A token's code stands for
the choice of one layer, and the layers take turns by position. So the share of codes that differ is the share of all
routing decisions that do.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tercet.models import CausalLM

_CODES = 65535  # they are 1 to this; 0 stands for unknown
_SCRAMBLER, _PRIME = 40503, 65521


def hook(model: CausalLM) -> None:
    """Have each layer of experts keep the choice of its latest pass."""
    for module in model.get_decoder().modules():
        if hasattr(module, "is_concatenated") and hasattr(module, "has_gate"):  # as transformers marks experts
            module.tercet_choice = None
            module.register_forward_pre_hook(_keep_choice, with_kwargs=True)


def experts_of(model: CausalLM) -> list[nn.Module]:
    """The model's hooked layers of experts."""
    return [module for module in model.modules() if hasattr(module, "tercet_choice")]


def latest_codes(experts: list[Any], positions: Tensor) -> Tensor:
    """The code of each token of the latest pass: [tokens]. `positions` are the tokens' own, in their sequences."""
    experts = [module for module in experts if module.tercet_choice is not None]  # some are for images alone
    most = max(module.tercet_choice.shape[1] for module in experts)
    choices = torch.stack([_widened(module.tercet_choice, most) for module in experts])  # [layers, tokens, chosen]
    tokens = torch.arange(len(positions), device=positions.device)
    chosen = choices[positions % len(experts), tokens].long()
    scrambled = (chosen + 1) * _SCRAMBLER % _PRIME
    return scrambled.square().sum(dim=1) % _CODES + 1  # a sum, since their order does not matter


def _widened(choice: Tensor, width: int) -> Tensor:
    return choice if choice.shape[1] == width else nn.functional.pad(choice, (0, width - choice.shape[1]), value=-1)


def _keep_choice(module: Any, arguments: tuple[Tensor, ...], options: dict[str, Tensor]) -> None:
    _hidden, choice, *_ = *arguments, *options.values()
    module.tercet_choice = choice.flatten(0, -2)  # [tokens, chosen]
