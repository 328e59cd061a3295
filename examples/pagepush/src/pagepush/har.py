"""From a browser's HAR file to a manifest. What a HAR does not record is estimated, and can be edited afterwards."""

import logging
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import ValidationError

from pagepush import files
from pagepush.har_format import Entry, Har, Log
from pagepush.manifest import MAX_RESOURCES, Manifest, PushGroup, Resource, domain_of

log = logging.getLogger(__name__)

MAX_BYTES = 512 << 20
AFTER_LOAD_MS = 2000  # scripts go on loading a page after its load event; later requests are polls and clicks
_MAX_CPU_MS = 1000  # a longer pause is a timer or a click, not work
_BEFORE_A_NAME = "/\"'`(="  # what comes before a file's name where HTML, CSS or a script refers to it
_CPU_MS_PER_KB = {"document": 0.2, "stylesheet": 0.1, "script": 0.5}  # the types that can ask for more


def import_har(
    path: Path, trainable: Sequence[str] = (), above_fold: Sequence[str] = (), skip: Sequence[str] = ()
) -> Manifest:
    """Make a manifest of a HAR file's first page. `trainable` are glob patterns of domains, the others of URLs."""
    try:
        recording = files.read(Har, path, MAX_BYTES).log
        entries = _of_first_page(recording, skip)
        visible = _matching("--above-fold", above_fold, [entry.url for entry in entries], _spellings_of_url)
        resources = _resources(entries, recording, visible)
        return Manifest(format=1, url=entries[0].url, groups=_groups(resources, trainable))
    except ValueError as error:
        cause = files.explain(error) if isinstance(error, ValidationError) else error
        raise files.PagepushError(f"{path}: {cause}") from None


def _groups(resources: list[Resource], trainable: Sequence[str]) -> tuple[PushGroup, ...]:
    """The resources by domain. Without patterns, the page's own domain and its subdomains are trainable."""
    by_domain: dict[str, list[Resource]] = {}
    for resource in resources:
        by_domain.setdefault(domain_of(resource.url), []).append(resource)
    if trainable:
        ours = _matching("--trainable", trainable, list(by_domain), _spellings_of_domain)
    else:
        site = domain_of(resources[0].url).removeprefix("www.")
        ours = {domain for domain in by_domain if domain == site or domain.endswith(f".{site}")}
    return tuple(
        PushGroup(domain=domain, trainable=domain in ours, resources=tuple(members))
        for domain, members in by_domain.items()
    )


def _of_first_page(recording: Log, skip: Sequence[str]) -> list[Entry]:
    """One entry for each URL that the first page fetched while it loaded, from its document on."""
    skipped = _matching("--skip", skip, [entry.url for entry in recording.entries], _spellings_of_url)
    entries = [entry for entry in recording.entries if entry.is_part_of_a_load and entry.url not in skipped]
    entries.sort(key=lambda entry: entry.started)
    page = next((entry for entry in entries if entry.type == "document" and entry.destination != "iframe"), None)
    if not page:
        raise ValueError("it has no HTML document that was fetched with GET. Start recording before the page loads.")
    loaded_ms = next((listed.timings.on_load for listed in recording.pages if listed.id == page.pageref), -1)
    by_url: dict[str, Entry] = {}
    for entry in entries[entries.index(page) :]:
        is_late = loaded_ms > 0 and _ms(entry.started - page.started) > loaded_ms + AFTER_LOAD_MS
        is_next_page = entry.destination == "document" and entry is not page
        if is_late or is_next_page:
            break
        if entry.pageref == page.pageref:
            by_url.setdefault(entry.url, entry)
    if len(by_url) > MAX_RESOURCES:
        raise ValueError(f"its page has {len(by_url):,} resources, and a manifest may have {MAX_RESOURCES:,}.")
    if others := len({entry.url for entry in entries} - by_url.keys()):
        log.warning("Left out, as from another page or long after the load: %d of the URLs.", others)
    if cached := sum(entry.was_cached for entry in by_url.values()):
        log.warning("Sizes are guesses for what came from the cache (%d). Record with the cache disabled.", cached)
    return list(by_url.values())


def _resources(entries: list[Entry], recording: Log, visible: set[str]) -> list[Resource]:
    """A resource for each of a page's entries. `visible` are more URLs that are above the fold."""
    redirects = {entry.redirects_to: entry for entry in recording.entries}
    parents = [_parent(entry, entries[:number], redirects) if number else None for number, entry in enumerate(entries)]
    round_trips = _round_trips_ms(entries)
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
            cache_s=entry.cache_s,
            above_fold=number == 0 or blocks_painting or entry.url in visible,
        )
        resources.append(resource)
    return resources


def _round_trips_ms(entries: list[Entry]) -> dict[str, float]:
    """Each domain's round trip, taken from its first TCP handshake."""
    round_trips: dict[str, float] = {}
    for entry in entries:
        handshake = entry.timings.connect - max(0, entry.timings.ssl)
        if handshake > 0:
            round_trips.setdefault(domain_of(entry.url), handshake)
    return round_trips


def _parent(entry: Entry, earlier: list[Entry], redirects: dict[str | None, Entry]) -> int:
    """The id of the resource that asked for an entry.

    DevTools records the initiator. Failing that: a referrer that is not the page, or a body that names the file.
    """
    ids = {candidate.url: number for number, candidate in enumerate(earlier)}
    while entry.url in redirects and redirects[entry.url].started < entry.started:  # back to the first request
        entry = redirects[entry.url]
    for asker in entry.askers:
        if asker in ids:
            return ids[asker]
    if referrer := ids.get(entry.request.header("referer")):
        return referrer
    name = urlsplit(entry.url).path.rpartition("/")[2]
    if name:
        for number, candidate in enumerate(earlier):
            body = candidate.response.content.text
            if candidate.type in _CPU_MS_PER_KB and any(mark + name in body for mark in _BEFORE_A_NAME):
                return number
    return 0


def _cpu_ms(entry: Entry, first_child: datetime | None) -> float:
    """Estimate the time to process a resource: from the pause before its first child, or else from its size."""
    if first_child is None:
        return entry.size / 1000 * _CPU_MS_PER_KB.get(entry.type, 0)
    pause_ms = _ms(first_child - entry.started) - entry.time
    return min(max(0, pause_ms), _MAX_CPU_MS)


def _ms(span: timedelta) -> float:
    return span / timedelta(milliseconds=1)


def _matching(
    option: str, patterns: Sequence[str], names: Sequence[str], spellings: Callable[[str], Iterable[str]]
) -> set[str]:
    """The names of which any spelling matches any pattern. Raises for a pattern of `option` that matches none."""
    found: set[str] = set()
    for pattern in patterns:
        matches = {name for name in names if any(fnmatchcase(spelling, pattern) for spelling in spellings(name))}
        if names and not matches:
            raise ValueError(f"{option} {pattern} matches nothing. It is a glob pattern for names such as {names[0]}")
        found |= matches
    return found


def _spellings_of_url(url: str) -> Iterable[str]:
    """A URL with and without its query."""
    return url, url.partition("?")[0]


def _spellings_of_domain(domain: str) -> Iterable[str]:
    """A domain as patterns may name it: the port may be left out, and `*.example.com` includes example.com."""
    host = urlsplit(f"//{domain}").hostname or domain
    return domain, host, f".{host}"
