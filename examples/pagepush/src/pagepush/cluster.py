"""Group pages whose trees of resources are alike, so that one model can serve each group."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from apted import APTED, Config
from scipy.cluster import hierarchy

from pagepush.files import PagepushError
from pagepush.manifest import Manifest


class _Node(NamedTuple):
    """A resource, as APTED compares it. `name` is its type."""

    name: str
    size: int
    children: tuple["_Node", ...]


class _Costs(Config):  # type: ignore[misc]
    """Adding or removing a resource costs 1, as does another type. Another size costs up to a half."""

    valuecls = float

    def rename(self, one: _Node, other: _Node) -> float:
        if one.name != other.name:
            return 1
        return abs(one.size - other.size) / max(one.size, other.size, 1) / 2


def _tree(page: Manifest, id: int = 0) -> _Node:
    """A resource and all below it. Siblings are sorted, since their order differs from one recording to the next."""
    resource = page.resources[id]
    children = sorted(_tree(page, child) for child in page.children[id])
    return _Node(resource.type, resource.size, tuple(children))


def distance(one: Manifest, other: Manifest) -> float:
    """Tree edit distance, for each resource of the larger page."""
    first, second = _tree(one), _tree(other)
    edits = 0.0 if first == second else float(APTED(first, second, _Costs()).compute_edit_distance())
    return edits / max(len(one.resources), len(other.resources))


def cluster(pages: Sequence[Manifest], threshold: float) -> dict[str, int]:
    """The number of each URL's cluster, in which no two pages are further apart than `threshold`.

    Clusters are numbered as they first occur.
    """
    distances = [distance(one, other) for one, other in itertools.combinations(pages, 2)]
    labels = [0]  # for a single page
    if distances:
        labels = hierarchy.fcluster(hierarchy.linkage(distances, "complete"), threshold, "distance")
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
    by_url: dict[str, int] = {}
    for page, label in zip(pages, labels, strict=True):
        if page.url in by_url and by_url[page.url] != numbers[label]:
            raise PagepushError(f"Two manifests for {page.url} fall in different clusters. Keep one of them.")
        by_url[page.url] = numbers[label]
    return by_url
