"""The groups that were stored last, still decoded. Most go into a batch and to the trainer moments later."""

from collections import OrderedDict

from tercet.records.experience import Group

_MAX_BYTES, _MAX_GROUPS = 64 << 20, 1024
_BYTES_AN_EXPERIENCE = 1000  # beside its arrays


class RecentGroups:
    """By serial. One that is rolled back is overwritten when its serial is next given out."""

    def __init__(self) -> None:
        self._entries: OrderedDict[int, tuple[Group, bytes]] = OrderedDict()
        self._bytes = 0

    def get(self, serial: int) -> tuple[Group, bytes] | None:
        return self._entries.get(serial)

    def add(self, serial: int, group: Group, payload: bytes) -> None:
        self.drop(serial)
        self._entries[serial] = group, payload
        self._bytes += _size(group, payload)
        while self._bytes > _MAX_BYTES or len(self._entries) > _MAX_GROUPS:
            self.drop(next(iter(self._entries)))

    def drop(self, serial: int) -> None:
        if entry := self._entries.pop(serial, None):
            self._bytes -= _size(*entry)


def _size(group: Group, payload: bytes) -> int:
    return 2 * len(payload) + _BYTES_AN_EXPERIENCE * len(group.experiences)
