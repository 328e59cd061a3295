"""A page: its resources, and which one makes the browser ask for which."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, model_validator

from pagepush import files

MAX_RESOURCES = 1000
MAX_DEPTH = 64
MAX_BYTES = 16 << 20

Type = Literal["document", "stylesheet", "script", "image", "font", "fetch"]
Milliseconds = Annotated[float, Field(ge=0, le=600_000)]


class Record(BaseModel):
    """A frozen model that refuses unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Resource(Record):
    id: int  # the order in which they were asked for; the page itself is 0
    parent: int | None  # the browser learns of this resource when it has processed that one
    url: str = Field(pattern=r"^https?://[^\x00-\x20\x7f]+$")
    type: Type
    size: int = Field(ge=0, le=1 << 32)  # bytes on the wire
    server_ms: Milliseconds = 0  # from the request's arrival to the first byte
    cpu_ms: Milliseconds = 0  # to parse or run it, on the machine that recorded it
    cache_s: int = Field(0, ge=0)
    above_fold: bool = False


class PushGroup(Record):
    """The resources of one domain. A server can push only within its own group."""

    domain: str
    trainable: bool  # whether you control its server, so that it can push
    resources: tuple[Resource, ...]


class Manifest(Record):
    format: Literal[1]
    url: str
    groups: tuple[PushGroup, ...]

    @cached_property
    def resources(self) -> list[Resource]:
        """The resources of all groups, indexed by id."""
        unsorted = [resource for group in self.groups for resource in group.resources]
        return sorted(unsorted, key=lambda resource: resource.id)

    @cached_property
    def group_of(self) -> dict[int, PushGroup]:
        return {resource.id: group for group in self.groups for resource in group.resources}

    @cached_property
    def children(self) -> list[list[int]]:
        """For each resource, the ids of those that it makes the browser ask for."""
        children: list[list[int]] = [[] for _ in self.resources]
        for resource in self.resources[1:]:
            children[resource.parent or 0].append(resource.id)
        return children

    def ancestors(self, target: int) -> list[int]:
        """The ids of the resources that lead to a target, from the page down to its parent."""
        parent = self.resources[target].parent
        return [] if parent is None else [*self.ancestors(parent), parent]

    @model_validator(mode="after")
    def _is_a_page(self) -> Self:
        resources = self.resources
        if not 1 <= len(resources) <= MAX_RESOURCES:
            raise ValueError(f"it has {len(resources):,} resources, and may have 1 to {MAX_RESOURCES:,}")
        if missing := set(range(len(resources))) - {resource.id for resource in resources}:
            raise ValueError(f"the ids must be 0 to {len(resources) - 1}, each once, but there is no {min(missing)}")
        if (resources[0].url, resources[0].type, resources[0].parent) != (self.url, "document", None):
            raise ValueError("resource 0 must be the page: a document with the manifest's url and no parent")
        if len({group.domain for group in self.groups}) < len(self.groups):
            raise ValueError("two groups have the same domain")
        first_with: dict[str, int] = {}
        for resource in resources:
            if resource.url in first_with:
                raise ValueError(f"resources {first_with[resource.url]} and {resource.id} have the same url")
            first_with[resource.url] = resource.id
            if domain_of(resource.url) != self.group_of[resource.id].domain:
                raise ValueError(f"resource {resource.id} belongs in the group {domain_of(resource.url)!r}")
            if resource.id and (resource.parent is None or not 0 <= resource.parent < resource.id):
                raise ValueError(f"the parent of resource {resource.id} must be an earlier resource")
            if len(self.ancestors(resource.id)) > MAX_DEPTH:
                raise ValueError(f"resource {resource.id} is nested more than {MAX_DEPTH} deep")
        return self


def domain_of(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2].lower()


def read_manifest(path: Path) -> Manifest:
    if path.suffix.lower() == ".har":
        raise files.PagepushError(f"{path} is a HAR file. Make a manifest of it with `pagepush import`.")
    return files.read(Manifest, path, MAX_BYTES)
