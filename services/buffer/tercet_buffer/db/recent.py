"""The groups that were stored last, still decoded. Most go into a batch and to the trainer moments later."""

from collections import OrderedDict
from typing import NamedTuple

from tercet.records.experience import Group

_MAX_BYTES, _MAX_GROUPS = 64 << 20, 1024
_BYTES_AN_EXPERIENCE = 1000  # beside its arrays


class RecentGroup(NamedTuple):
    group: Group
    payload: bytes

    @property
    def size(self) -> int:
        """Roughly its bytes in memory: the payload, and as much again decoded."""
        return 2 * len(self.payload) + _BYTES_AN_EXPERIENCE * len(self.group.experiences)


class RecentGroups:
    """A cache of groups by serial. One that is rolled back is overwritten when its serial is next given out."""

    def __init__(self) -> None:
        self._entries: OrderedDict[int, RecentGroup] = OrderedDict()
        self._bytes = 0

    def get(self, serial: int) -> RecentGroup | None:
        return self._entries.get(serial)

    def add(self, serial: int, group: Group, payload: bytes) -> None:
        self.drop(serial)
        entry = RecentGroup(group, payload)
        self._entries[serial] = entry
        self._bytes += entry.size
        while self._bytes > _MAX_BYTES or len(self._entries) > _MAX_GROUPS:
            oldest = next(iter(self._entries))
            self.drop(oldest)

    def drop(self, serial: int) -> None:
        entry = self._entries.pop(serial, None)
        if entry is not None:
            self._bytes -= entry.size
