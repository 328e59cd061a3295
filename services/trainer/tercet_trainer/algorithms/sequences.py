"""Where the sequences are in a flat tensor of tokens."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tercet.models.transfers import upload


class Sequences:
    """Sequences of these lengths, end to end."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        self._device = device

    def sums(self, values: Tensor) -> Tensor:
        """From [tokens] to [sequences]: the sum of each sequence's values."""
        return values.new_zeros(len(self.lengths)).index_add(0, self._owners, values)

    def means(self, values: Tensor) -> Tensor:
        """From [tokens] to [sequences]: the mean of each sequence's values."""
        return self.sums(values) / upload(np.array(self.lengths), self._device, np.float32)

    def spread(self, values: Tensor) -> Tensor:
        """From [sequences] to [tokens]: each token gets its sequence's value."""
        return values[self._owners]

    @cached_property
    def _owners(self) -> Tensor:
        """The number of each token's sequence: [tokens]."""
        return upload(np.repeat(np.arange(len(self.lengths)), self.lengths), self._device)
