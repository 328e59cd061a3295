"""Two ways to get next-token logits for a changing set of rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from tercet.models.attention import PackedAttention, Segment, hidden_states
from tercet.models.loading import Model
from tercet_explorer.engine.cache import KeyValueCache


class Decoder(Protocol):
    def prefill(self, prompts: Sequence[Sequence[int]], copies: Sequence[int]) -> Tensor:
        """Compute each prompt once and append `copies` rows for it. Returns [prompts, vocabulary]."""

    def decode(self, tokens: Sequence[int]) -> Tensor:
        """Feed each row one token. Returns [rows, vocabulary]."""

    def keep(self, order: Sequence[int]) -> None:
        """Row i becomes what row order[i] was. The other rows are dropped."""


class FastDecoder:
    """Rows of any prompt and length, in one forward pass."""

    def __init__(self, model: Model) -> None:
        self._model, self._head = model, model.get_output_embeddings()
        self._cache = KeyValueCache()

    def prefill(self, prompts: Sequence[Sequence[int]], copies: Sequence[int]) -> Tensor:
        packed = PackedAttention([Segment(prompt) for prompt in prompts])
        hidden = packed.run(self._model, self._cache.storing(packed, packed.lengths, copies))
        logits: Tensor = self._head(hidden[torch.tensor(packed.lengths).cumsum(0) - 1])
        return logits

    def decode(self, tokens: Sequence[int]) -> Tensor:
        positions = list(self._cache.lengths)
        attend = self._cache.extending(self._model.device, self._model.dtype)
        logits: Tensor = self._head(hidden_states(self._model, tokens, positions, attend))
        return logits

    def keep(self, order: Sequence[int]) -> None:
        self._cache.keep(order)


@dataclass(eq=False)
class _PromptBatch:
    cache: dict[str, Any]  # under the keyword that this model uses for it
    rows: int


class PlainDecoder:
    """The model's own attention and cache, with one forward pass for each prompt. Its rows need no padding."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._rows: list[tuple[_PromptBatch, int]] = []

    def prefill(self, prompts: Sequence[Sequence[int]], copies: Sequence[int]) -> Tensor:
        logits = []
        for prompt, count in zip(prompts, copies, strict=True):
            batch = _PromptBatch({}, count)
            logits.append(self._forward(batch, [list(prompt)] * count)[0])
            self._rows += [(batch, index) for index in range(count)]
        return torch.stack(logits)

    def decode(self, tokens: Sequence[int]) -> Tensor:
        # Not every kind of cache can drop a row, so a finished one is fed a filler until its whole prompt is done.
        inputs = {batch: [[0] for _ in range(batch.rows)] for batch, _ in self._rows}
        for (batch, index), token in zip(self._rows, tokens, strict=True):
            inputs[batch][index] = [token]
        logits = {batch: self._forward(batch, ids) for batch, ids in inputs.items()}
        return torch.stack([logits[batch][index] for batch, index in self._rows])

    def keep(self, order: Sequence[int]) -> None:
        self._rows = [self._rows[source] for source in order]

    def _forward(self, batch: _PromptBatch, ids: list[list[int]]) -> Tensor:
        output = self._model(input_ids=torch.tensor(ids, device=self._model.device), use_cache=True, **batch.cache)
        names = [name for name in ("cache", "past_key_values", "cache_params", "state") if name in output]
        if not names:
            raise NotImplementedError(f"{type(self._model).__name__} returns no cache to decode from")
        batch.cache = {names[0]: output[names[0]]}
        logits: Tensor = output.logits[:, -1].clone()
        return logits
