"""AdamW on float32 master weights, for a model that may compute in bfloat16."""

import time
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tercet.models import CausalLM
from tercet_trainer.parallel.sharding import own_shard


def computing_dtype(model: CausalLM, parameter: str, dtype: torch.dtype) -> torch.dtype:
    """The type that a parameter computes in: `dtype`, unless the model's class insists on float32 for it."""
    precise = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    return torch.float32 if any(part in parameter for part in precise) else dtype


class MasterOptimizer:
    """Takes a float32 model and casts it to `dtype`, but keeps and updates its float32 weights, the masters.

    In bfloat16 alone, a step of 1e-6 would round to nothing.

    With `offload_from`, the model ends up on that device, while the masters, their gradients and Adam's state are on
    the host. The model may come from either.
    """

    def __init__(
        self,
        model: CausalLM,
        dtype: torch.dtype,
        value_head: torch.nn.Module | None = None,
        offload_from: torch.device | None = None,
    ) -> None:
        self._offload_from = offload_from
        self._copying: Future[Any] | None = None
        self.held_s = 0.0  # how long updates have waited for checkpoints, in all
        self._masters: dict[str, Tensor] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []  # each parameter that is not its own master, with its master
        # Parameters only: buffers such as rotary frequencies must stay float32, as from_pretrained leaves them.
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                self._masters[name] = self._master_of(parameter, computing_dtype(model, name, dtype))
        if offload_from:
            torch.nn.Module.to(model, offload_from)  # the buffers; transformers' own `to` objects to quantized models
        matrices = [master for master in self._masters.values() if master.ndim > 1]
        vectors = [master for master in self._masters.values() if master.ndim <= 1]
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
        if value_head:
            named = value_head.named_parameters("value_head")
            value_masters = {name: self._master_of(parameter, torch.float32) for name, parameter in named}
            self._masters |= value_masters
            groups.append({"params": list(value_masters.values()), "weight_decay": 0.0})
        self._adam = torch.optim.AdamW(groups, fused=True)
        # Made now, not at the first step, so that a checkpoint has tensors to be loaded into.
        for master in self._masters.values():
            master.grad = _zeros_like(master)
            moments = {"exp_avg": _zeros_like(master), "exp_avg_sq": _zeros_like(master)}
            self._adam.state[master] = {"step": torch.zeros((), device=master.device), **moments}

    def _master_of(self, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        """The tensor that Adam updates. If the parameter cannot be that itself, it becomes a copy of it."""
        if dtype == torch.float32 and not self._offload_from:
            return parameter
        master = parameter.data.cpu() if self._offload_from else parameter.data
        parameter.data = master.to(self._offload_from or master.device, dtype, copy=True)
        parameter.register_post_accumulate_grad_hook(partial(_accumulate_into, master))
        self._copies.append((parameter, master))
        return master

    def step(self, hyperparameters: Mapping[str, float]) -> float:
        """Apply and clear the gradients, and return their norm. Gradients that are not finite are discarded."""
        self._use(hyperparameters)
        norm = torch.nn.utils.clip_grad_norm_(self._masters.values(), hyperparameters["max_grad_norm"])
        if hasattr(norm, "full_tensor"):
            norm = norm.full_tensor()  # over all ranks
        if norm.isfinite():
            self.wait_for_copy()
            self._adam.step()
            self.refresh_model()
        self.discard_gradients()
        return float(norm)

    def _use(self, hyperparameters: Mapping[str, float]) -> None:
        """Give Adam a batch's settings. Only matrices decay, and a value head has a learning rate of its own."""
        for group in self._adam.param_groups:
            group["lr"] = hyperparameters["lr"]
            group["betas"] = (hyperparameters["beta1"], hyperparameters["beta2"])
        matrices, _vectors, *value_heads = self._adam.param_groups
        matrices["weight_decay"] = hyperparameters["weight_decay"]
        for group in value_heads:
            group["lr"] = hyperparameters["value_lr"]

    def hold_updates_until(self, copying: Future[Any]) -> None:
        """Leave the state as it is until another thread has copied it."""
        self._copying = copying

    def wait_for_copy(self) -> None:
        """Wait until a checkpoint has copied the state. Call it before changing that."""
        if self._copying:
            started = time.perf_counter()
            self._copying.exception()  # waits; if the copy failed, the checkpoint reports that
            self.held_s += time.perf_counter() - started
            self._copying = None

    def discard_gradients(self) -> None:
        """Set the gradients to zero. They stay tensors, so Adam also steps the weights that get no new one."""
        self._adam.zero_grad(set_to_none=False)
        for parameter, _ in self._copies:
            parameter.grad = None

    def gradient_norms(self) -> Tensor:
        """The norm of each weight's gradient, or of this rank's shard of it."""
        gradients: list[Any] = [master.grad for master in self._masters.values()]
        return torch.stack([own_shard(gradient).norm() for gradient in gradients])

    @torch.no_grad()
    def refresh_model(self) -> None:
        """Copy the masters into the model's parameters."""
        for parameter, master in self._copies:
            parameter.copy_(master)

    def state(self) -> dict[str, Tensor]:
        """The masters and Adam's state, by name. They are the live tensors, so loading into them restores both."""
        tensors = {}
        for name, master in self._masters.items():
            tensors[f"model.{name}"] = master.detach()
            tensors |= {f"optimizer.{name}.{key}": value for key, value in self._adam.state[master].items()}
        return tensors


def _zeros_like(master: Tensor) -> Tensor:
    """Zeros in a master's shape. NumPy's take no time until they are used, so the first version is published sooner."""
    is_plain = master.is_cpu and type(master.data) is Tensor and master.is_contiguous()
    return torch.from_numpy(np.zeros(master.shape, np.float32)) if is_plain else torch.zeros_like(master)


def _accumulate_into(master: Tensor, parameter: Tensor) -> None:
    """Move a parameter's gradient into its master's, so that micro-batches are summed in float32."""
    assert master.grad is not None and parameter.grad is not None
    master.grad.add_(parameter.grad.to(master.device))
    parameter.grad = None
