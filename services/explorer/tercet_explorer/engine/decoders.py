"""Two ways to get next-token logits for a changing set of rows."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from tercet.models.attention import PackedAttention, Segment, hidden_states
from tercet.models.loading import Model
from tercet_explorer.engine.cache import KeyValueCache

# A prompt, and for each of its rows the tokens that follow it so far.
Start = tuple[Sequence[int], Sequence[Sequence[int]]]


class Decoder(Protocol):
    def prefill(self, starts: Sequence[Start]) -> Tensor:
        """Append rows. Returns [new rows, vocabulary]."""

    def decode(self, tokens: Sequence[int]) -> Tensor:
        """Feed each row one token. Returns [rows, vocabulary]."""

    def keep(self, order: Sequence[int]) -> None:
        """Row i becomes what row order[i] was. The other rows are dropped."""


class FastDecoder:
    """Rows of any prompt and length, in one forward pass."""

    def __init__(self, model: Model) -> None:
        self._model, self._head = model, model.get_output_embeddings()
        self._cache = KeyValueCache()

    def prefill(self, starts: Sequence[Start]) -> Tensor:
        segments: list[Segment] = []
        rows = []  # the last segment of each
        for prompt, replies in starts:
            parent = len(segments)
            segments.append(Segment(prompt))
            for reply in replies:
                rows.append(len(segments) if reply else parent)
                segments += [Segment(reply, parent)] if reply else []
        packed = PackedAttention(segments)
        hidden = packed.run(self._model, self._cache.storing(packed, rows))
        logits: Tensor = self._head(hidden[torch.tensor(packed.lengths).cumsum(0) - 1])  # [segments, vocabulary]
        return logits[rows]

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

    def prefill(self, starts: Sequence[Start]) -> Tensor:
        logits = []
        for prompt, replies in starts:
            for _, equally_long in itertools.groupby(replies, len):
                ids = [[*prompt, *reply] for reply in equally_long]
                batch = _PromptBatch({}, len(ids))
                logits.append(self._forward(batch, ids))
                self._rows += [(batch, index) for index in range(len(ids))]
        return torch.cat(logits)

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
