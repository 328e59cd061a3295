"""From a browser's HAR file to a manifest. What a HAR does not record is estimated, and can be edited afterwards."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import urldefrag, urlsplit

from pydantic import AwareDatetime, BaseModel, Field, ValidationError

from pagepush import files
from pagepush.manifest import MAX_RESOURCES, Manifest, PushGroup, Resource, Type, domain_of

MAX_BYTES = 512 << 20
_TYPES: dict[str, Type] = {
    "image/": "image",
    "html": "document",
    "css": "stylesheet",
    "script": "script",
    "font": "font",
}
_CPU_MS_PER_KB = {"document": 0.2, "stylesheet": 0.1, "script": 0.5}  # the types that can ask for more


class _Header(BaseModel):
    name: str
    value: str


class _Message(BaseModel):
    headers: list[_Header] = []

    def header(self, name: str) -> str:
        return ", ".join(each.value for each in self.headers if each.name.lower() == name)


class _Request(_Message):
    method: str
    url: str


class _Content(BaseModel):
    size: int = 0
    mime_type: str | None = Field("", alias="mimeType")
    text: str | None = ""


class _Response(_Message):
    status: int
    content: _Content = _Content()
    body_size: int | None = Field(0, alias="bodySize")
    transfer_size: int | None = Field(0, alias="_transferSize")


class _Timings(BaseModel):
    wait: float = 0
    connect: float = 0  # with `ssl` in it; either is -1 if there was none
    ssl: float = 0


class _Entry(BaseModel):
    started: AwareDatetime = Field(alias="startedDateTime")
    time: float = Field(0, ge=-1, le=1e9)
    pageref: str | None = None
    request: _Request
    response: _Response
    timings: _Timings = _Timings()
    initiator: Any = Field(None, alias="_initiator")
    resource_type: str | None = Field(None, alias="_resourceType")

    @property
    def url(self) -> str:
        return urldefrag(self.request.url).url.replace(" ", "%20")

    @property
    def type(self) -> Type:
        mime = "" if self.resource_type in ("xhr", "fetch") else (self.response.content.mime_type or "").lower()
        guess: Type = next((name for part, name in _TYPES.items() if part in mime), "fetch")
        return next((name for name in _TYPES.values() if name == self.resource_type), guess)

    @property
    def size(self) -> int:
        response = self.response
        sizes = (response.transfer_size, response.body_size) if response.status != 304 else ()
        return next((size for size in sizes if size and size > 0), max(0, response.content.size))


class _Log(BaseModel):
    entries: list[_Entry]


class _Har(BaseModel):
    log: _Log


def import_har(path: Path, trainable: Sequence[str] = (), above_fold: Sequence[str] = ()) -> Manifest:
    """`trainable` are patterns of domains, and `above_fold` of URLs."""
    try:
        entries = _of_first_page(files.read(_Har, path, MAX_BYTES).log.entries)
        resources, site = _resources(entries, above_fold), domain_of(entries[0].url).removeprefix("www.")
        groups = [
            PushGroup(
                domain=domain,
                trainable=_matches(domain, trainable) if trainable else f".{domain}".endswith(f".{site}"),
                resources=tuple(each for each in resources if domain_of(each.url) == domain),
            )
            for domain in dict.fromkeys(domain_of(each.url) for each in resources)
        ]
        return Manifest(format=1, url=entries[0].url, groups=tuple(groups))
    except ValueError as error:
        cause = files.explain(error) if isinstance(error, ValidationError) else error
        raise files.PagepushError(f"{path}: {cause}") from None


def _of_first_page(entries: list[_Entry]) -> list[_Entry]:
    """Each URL that it fetched, once, from the document on."""
    by_url: dict[str, _Entry] = {}
    page = None
    for entry in sorted(entries, key=lambda entry: entry.started):
        fetched = entry.request.method == "GET" and entry.response.status in (200, 206, 304)
        if fetched and entry.url.startswith(("http://", "https://")):
            page = page or (entry if entry.type == "document" else None)
            if page and entry.pageref == page.pageref:
                by_url.setdefault(entry.url, entry)
    if not by_url:
        raise ValueError("it has no HTML document. Start recording before the page loads.")
    if len(by_url) > MAX_RESOURCES:
        raise ValueError(f"its page has {len(by_url):,} resources, and a manifest may have {MAX_RESOURCES:,}.")
    return list(by_url.values())


def _resources(entries: list[_Entry], above_fold: Sequence[str]) -> list[Resource]:
    parents = [_parent(entry, entries[:number]) if number else None for number, entry in enumerate(entries)]
    round_trips: dict[str, float] = {}
    for entry in entries:
        if (handshake := entry.timings.connect - max(0, entry.timings.ssl)) > 0:
            round_trips.setdefault(domain_of(entry.url), handshake)
    resources = []
    for number, (entry, parent) in enumerate(zip(entries, parents, strict=True)):
        first_child = entries[parents.index(number)].started if number in parents else None
        blocks_painting = entry.type in ("stylesheet", "font") or (entry.type == "script" and parent == 0)
        resource = Resource(
            id=number,
            parent=parent,
            url=entry.url,
            type=entry.type,
            size=entry.size,
            server_ms=round(max(0, entry.timings.wait - round_trips.get(domain_of(entry.url), 0)), 1),
            cpu_ms=round(_cpu_ms(entry, first_child), 1),
            cache_s=_cache_s(entry.response),
            above_fold=not number or blocks_painting or _matches(entry.url, above_fold),
        )
        resources.append(resource)
    return resources


def _parent(entry: _Entry, earlier: list[_Entry]) -> int:
    """DevTools records the initiator. Failing that: a referrer that is not the page, or a body that names the file."""
    ids = {each.url: number for number, each in enumerate(earlier)}
    match entry.initiator:
        case {"url": str(url)} | {"stack": {"callFrames": [{"url": str(url)}, *_]}} if url in ids:
            return ids[url]
    if referrer := ids.get(entry.request.header("referer")):
        return referrer
    name = urlsplit(entry.url).path.rpartition("/")[2]
    for number, each in enumerate(earlier if name else ()):
        text = each.response.content.text or ""
        if each.type in _CPU_MS_PER_KB and any(before + name in text for before in "/\"'`(="):
            return number
    return 0


def _cpu_ms(entry: _Entry, first_child: datetime | None) -> float:
    if first_child is None:
        return entry.size / 1000 * _CPU_MS_PER_KB.get(entry.type, 0)
    pause_ms = (first_child - entry.started) / timedelta(milliseconds=1) - entry.time
    return min(max(0, pause_ms), 1000)  # a longer pause is a timer or a click, not work


def _cache_s(response: _Response) -> int:
    control = response.header("cache-control").lower()
    if "no-store" in control or "no-cache" in control:
        return 0
    if found := re.search(r'\bmax-age="?(\d{1,12})', control):
        return int(found[1])
    try:
        life = parsedate_to_datetime(response.header("expires")) - parsedate_to_datetime(response.header("date"))
    except (ValueError, TypeError):
        return 0
    return max(0, int(life.total_seconds()))


def _matches(text: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(text, pattern) for pattern in patterns)
