"""Group pages whose trees of resources are alike, so that one model can serve each group."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from apted import APTED, Config
from scipy.cluster import hierarchy

from pagepush.files import PagepushError
from pagepush.manifest import Manifest


class _Node(NamedTuple):
    name: str
    size: int
    children: tuple["_Node", ...]


class _Costs(Config):  # type: ignore[misc]
    """Adding or removing a resource costs 1, as does another type. Another size costs up to a half."""

    valuecls = float

    def rename(self, one: _Node, other: _Node) -> float:
        return 1 if one.name != other.name else abs(one.size - other.size) / max(one.size, other.size, 1) / 2


def _tree(page: Manifest, id: int = 0) -> _Node:
    """Siblings are sorted, since the order in which they load differs from one recording to the next."""
    resource = page.resources[id]
    return _Node(resource.type, resource.size, tuple(sorted(_tree(page, child) for child in page.children[id])))


def distance(one: Manifest, other: Manifest) -> float:
    """Tree edit distance, for each resource of the larger page."""
    first, second = _tree(one), _tree(other)
    edits = 0.0 if first == second else float(APTED(first, second, _Costs()).compute_edit_distance())
    return edits / max(len(one.resources), len(other.resources))


def cluster(pages: Sequence[Manifest], threshold: float) -> dict[str, int]:
    """No two pages of a cluster are further apart than `threshold`. Clusters are numbered as they first occur."""
    distances = list(itertools.starmap(distance, itertools.combinations(pages, 2)))
    labels = hierarchy.fcluster(hierarchy.linkage(distances, "complete"), threshold, "distance") if distances else [0]
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
    by_url: dict[str, int] = {}
    for page, label in zip(pages, labels, strict=True):
        if by_url.setdefault(page.url, numbers[label]) != numbers[label]:
            raise PagepushError(f"Two manifests for {page.url} fall in different clusters. Keep one of them.")
    return by_url
