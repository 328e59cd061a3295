"""The gated delta rule over whole runs of tokens, with torch's ordinary calls or with flash-linear-attention.

Each token decays the state S, moves what S recalls for its key k towards its value v, and reads S with its query q:

    S = decay * S;    S = S + rate * outer(k, v - k @ S);    output = q @ S

Keys have length 1, and queries 1 / sqrt(key dim). See Yang et al., "Gated Delta Networks" (2024), section 3.3.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from tercet.models.recurrent import DeltaInputs
from tercet.models.transfers import upload

NORM_EPSILON = 1e-6
CHUNK = 32  # tokens that are solved for at once
_FORGOTTEN = -30.0  # a log decay below which nothing is left; subnormal numbers are slow on a CPU


class DeltaScan(Protocol):
    """The delta rule for runs of tokens of given lengths, which lie end to end, the longest first."""

    def __call__(self, inputs: DeltaInputs, states: Tensor) -> tuple[Tensor, Tensor]:
        """Start each run from its state: [runs, heads, key dim, value dim]. Returns the outputs and the last states."""


ScanBackend = Callable[[Sequence[int], torch.device], DeltaScan]


def normalised(inputs: DeltaInputs) -> DeltaInputs:
    """The inputs in float32, with a query and a key of the right length for every head."""
    query, key, value, log_decay, rate = (tensor.float() for tensor in inputs.tensors())
    query = query * (query.square().sum(dim=2, keepdim=True) + NORM_EPSILON).rsqrt().mul(query.shape[2] ** -0.5)
    key = key * (key.square().sum(dim=2, keepdim=True) + NORM_EPSILON).rsqrt()
    sharing = value.shape[1] // key.shape[1]
    if sharing > 1:
        query, key = query.repeat_interleave(sharing, dim=1), key.repeat_interleave(sharing, dim=1)
    return DeltaInputs(query, key, value, log_decay, rate)


class PortableScan:
    """Takes all runs a chunk at a time. Within a chunk, the rule is a triangular system of equations."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self._size = min(CHUNK, lengths[0])
        ends = np.cumsum(lengths)
        chunks, is_token = [], []
        self._counts = []  # for each step, the runs that are still going: always the first so many
        for offset in range(0, lengths[0], self._size):
            going = sum(length > offset for length in lengths)
            places = (ends - lengths)[:going, None] + offset + np.arange(self._size)
            chunks.append(np.minimum(places, ends[:going, None] - 1))
            is_token.append(places < ends[:going, None])
            self._counts.append(going)
        tokens = np.concatenate(chunks).flatten()
        _, first_places = np.unique(tokens, return_index=True)
        self._tokens = upload(tokens, device)  # for each place in a chunk: its token, which padding repeats
        self._is_token = upload(np.concatenate(is_token)[:, None, :], device, np.float32)  # [chunks, 1, size]
        self._outputs = upload(first_places, device)  # for each token: its place in the chunks

    def __call__(self, inputs: DeltaInputs, states: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, log_decay, rate = normalised(inputs).map(self._in_chunks).tensors()
        # Padding neither decays a state nor writes to it. Both are [chunks, heads, size, 1].
        since_start = (log_decay * self._is_token).cumsum(dim=2)[..., None]
        rate = (rate * self._is_token)[..., None]

        is_later = torch.ones(self._size, self._size, dtype=torch.bool, device=key.device).triu(1)
        between = _decay((since_start - since_start.mT).masked_fill(is_later, -torch.inf))  # [.., reader, writer]
        reading = (query @ key.mT) * between
        # What a token writes depends on what the earlier ones of its chunk wrote. This solves for all of them.
        overlaps = (key @ key.mT) * between * rate
        identity = torch.eye(self._size, device=key.device)
        writing = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True) * rate.mT
        kept = _decay(since_start)  # of the state that the chunk began with
        lasting_keys = key * _decay(since_start[:, :, -1:] - since_start)  # as much as is left at the chunk's end

        parts = (torch.cat([key, query], dim=2), value, reading, writing, kept, lasting_keys)
        outputs, last_states = [], []
        for step in zip(*(part.split(self._counts) for part in parts), strict=True):
            going = len(step[0])
            if going < len(states):
                states, finished = states.split([going, len(states) - going])
                last_states.append(finished)
            output, states = _take_chunk(states, *step)
            outputs.append(output)
        by_place = torch.cat(outputs).transpose(1, 2).flatten(0, 1)
        output = by_place.index_select(0, self._outputs).to(inputs.value.dtype)
        return output, torch.cat([states, *reversed(last_states)]) if last_states else states

    def _in_chunks(self, tensor: Tensor) -> Tensor:
        """[tokens, heads, ...] as [chunks, heads, size, ...]."""
        chunks = tensor.index_select(0, self._tokens).view(-1, self._size, *tensor.shape[1:])
        return chunks.transpose(1, 2).contiguous()


def _take_chunk(
    states: Tensor, probes: Tensor, value: Tensor, reading: Tensor, writing: Tensor, kept: Tensor, lasting_keys: Tensor
) -> tuple[Tensor, Tensor]:
    """One chunk of each run. `probes` are its keys and then its queries. Returns its outputs, and the new states."""
    for_keys, for_queries = (probes @ states).chunk(2, dim=2)  # what the old states recall
    written = writing @ (value - kept * for_keys)
    output = kept * for_queries + reading @ written
    return output, torch.addcmul(lasting_keys.mT @ written, kept[:, :, -1:], states)


def _decay(logarithm: Tensor) -> Tensor:
    return logarithm.masked_fill(logarithm < _FORGOTTEN, -torch.inf).exp()


class FusedScan:
    """The same, by the Triton kernels of flash-linear-attention. They need CUDA and a 16-bit type."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        starts = np.cumsum([0, *lengths])
        self._starts = upload(starts, device)
        self._starts_on_host = torch.from_numpy(starts)  # or it would wait for the device to read them

    def __call__(self, inputs: DeltaInputs, states: Tensor) -> tuple[Tensor, Tensor]:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        output, last_states = chunk_gated_delta_rule(
            *(tensor[None] for tensor in inputs.tensors()),
            initial_state=states,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=self._starts,
            cu_seqlens_cpu=self._starts_on_host,
        )
        return output[0], last_states
