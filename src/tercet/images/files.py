"""The files behind the hashes by which groups name their images."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from tercet.records.experience import Group

Files = Mapping[str, bytes]  # by digest


def digests_in(groups: Iterable[Group]) -> list[str]:
    """The images that some groups name, each once."""
    experiences = (experience for group in groups for experience in group.experiences)
    return list(dict.fromkeys(image.digest for experience in experiences for image in experience.images))


def files_in(groups: Iterable[Group]) -> dict[str, bytes]:
    """The files that some groups' images have with them."""
    experiences = (experience for group in groups for experience in group.experiences)
    return {image.digest: image.data for experience in experiences for image in experience.images if image.data}


def attach(groups: Iterable[Group], files: Files) -> None:
    """Give each image of some groups its file."""
    for group in groups:
        for experience in group.experiences:
            experience.images = tuple(replace(image, data=files[image.digest]) for image in experience.images)


class FileCache:
    """The files that were used last, up to a number of bytes."""

    def __init__(self, max_bytes: int) -> None:
        self._files: OrderedDict[str, bytes] = OrderedDict()
        self._room = max_bytes

    def get(self, digest: str) -> bytes | None:
        if digest in self._files:
            self._files.move_to_end(digest)
        return self._files.get(digest)

    def add(self, digest: str, data: bytes) -> None:
        if self.get(digest) is not None:
            return
        self._files[digest] = data
        self._room -= len(data)
        while self._room < 0:
            _, oldest = self._files.popitem(last=False)
            self._room += len(oldest)
