"""Means of what an update sees, kept on the device until they are asked for."""

from collections import defaultdict

import torch
from torch import Tensor

from tercet_trainer.parallel import ranks


class Tally:
    """Running means by name. Noting values never waits for the device."""

    def __init__(self) -> None:
        self._sums: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._counts: defaultdict[str, int] = defaultdict(int)

    def note(self, name: str, values: Tensor, count: int | None = None) -> None:
        """Add values to a mean. With `count`, only so many of them are meant, and the others are 0."""
        self._sums[name].append(values.detach().sum(dtype=torch.float32))
        self._counts[name] += values.numel() if count is None else count

    def include(self, other: "Tally") -> None:
        """Add all that another tally has noted."""
        for name, sums in other._sums.items():
            self._sums[name] += sums
            self._counts[name] += other._counts[name]

    def means(self) -> dict[str, float]:
        """Each mean over all ranks. Every rank calls this."""
        own = {name: (torch.stack(sums).sum().item(), self._counts[name]) for name, sums in self._sums.items()}
        totals: defaultdict[str, float] = defaultdict(float)
        counts: defaultdict[str, int] = defaultdict(int)
        for of_rank in ranks.gather(own):
            for name, (total, count) in of_rank.items():
                totals[name] += total
                counts[name] += count
        return {name: total / counts[name] for name, total in totals.items()}
