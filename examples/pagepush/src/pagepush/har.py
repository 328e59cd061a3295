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
_CPU_MS_PER_KB = {"document": 0.2, "stylesheet": 0.1, "script": 0.5}  # the types that can ask for more


def import_har(
    path: Path, trainable: Sequence[str] = (), above_fold: Sequence[str] = (), skip: Sequence[str] = ()
) -> Manifest:
    """`trainable` are glob patterns of domains, and the others of URLs."""
    try:
        recording = files.read(Har, path, MAX_BYTES).log
        entries = _of_first_page(recording, skip)
        visible = _matching("--above-fold", above_fold, [each.url for each in entries], _spellings_of_url)
        resources, site = _resources(entries, recording, visible), domain_of(entries[0].url).removeprefix("www.")
        domains = list(dict.fromkeys(domain_of(each.url) for each in resources))
        ours = _matching("--trainable", trainable, domains, _spellings_of_domain)
        groups = [
            PushGroup(
                domain=domain,
                trainable=domain in ours if trainable else f".{domain}".endswith(f".{site}"),
                resources=tuple(each for each in resources if domain_of(each.url) == domain),
            )
            for domain in domains
        ]
        return Manifest(format=1, url=entries[0].url, groups=tuple(groups))
    except ValueError as error:
        cause = files.explain(error) if isinstance(error, ValidationError) else error
        raise files.PagepushError(f"{path}: {cause}") from None


def _of_first_page(recording: Log, skip: Sequence[str]) -> list[Entry]:
    """Each URL that it fetched while it loaded, once, from the document on."""
    skipped = _matching("--skip", skip, [each.url for each in recording.entries], _spellings_of_url)
    entries = [each for each in recording.entries if each.is_part_of_a_load and each.url not in skipped]
    entries.sort(key=lambda each: each.started)
    page = next((each for each in entries if each.type == "document" and each.destination != "iframe"), None)
    if not page:
        raise ValueError("it has no HTML document that was fetched with GET. Start recording before the page loads.")
    loaded_ms = next((each.timings.on_load for each in recording.pages if each.id == page.pageref), -1)
    by_url: dict[str, Entry] = {}
    for entry in entries[entries.index(page) :]:
        is_late = loaded_ms > 0 and _ms(entry.started - page.started) > loaded_ms + AFTER_LOAD_MS
        if is_late or (entry.destination == "document" and entry is not page):
            break
        if entry.pageref == page.pageref:
            by_url.setdefault(entry.url, entry)
    if len(by_url) > MAX_RESOURCES:
        raise ValueError(f"its page has {len(by_url):,} resources, and a manifest may have {MAX_RESOURCES:,}.")
    if others := len({each.url for each in entries} - by_url.keys()):
        log.warning("Left out, as from another page or long after the load: %d of the URLs.", others)
    if cached := sum(each.was_cached for each in by_url.values()):
        log.warning("Sizes are guesses for what came from the cache (%d). Record with the cache disabled.", cached)
    return list(by_url.values())


def _resources(entries: list[Entry], recording: Log, visible: set[str]) -> list[Resource]:
    redirects = {each.redirects_to: each for each in recording.entries}
    parents = [_parent(entry, entries[:number], redirects) if number else None for number, entry in enumerate(entries)]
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
            cache_s=entry.cache_s,
            above_fold=not number or blocks_painting or entry.url in visible,
        )
        resources.append(resource)
    return resources


def _parent(entry: Entry, earlier: list[Entry], redirects: dict[str | None, Entry]) -> int:
    """DevTools records the initiator. Failing that: a referrer that is not the page, or a body that names the file."""
    ids = {each.url: number for number, each in enumerate(earlier)}
    while (before := redirects.get(entry.url)) and before.started < entry.started:
        entry = before
    if asker := next((url for url in entry.askers if url in ids), None):
        return ids[asker]
    if referrer := ids.get(entry.request.header("referer")):
        return referrer
    name = urlsplit(entry.url).path.rpartition("/")[2]
    for number, each in enumerate(earlier if name else ()):
        if each.type in _CPU_MS_PER_KB and any(mark + name in each.response.content.text for mark in "/\"'`(="):
            return number
    return 0


def _cpu_ms(entry: Entry, first_child: datetime | None) -> float:
    if first_child is None:
        return entry.size / 1000 * _CPU_MS_PER_KB.get(entry.type, 0)
    pause_ms = _ms(first_child - entry.started) - entry.time
    return min(max(0, pause_ms), 1000)  # a longer pause is a timer or a click, not work


def _ms(span: timedelta) -> float:
    return span / timedelta(milliseconds=1)


def _matching(
    option: str, patterns: Sequence[str], names: Sequence[str], spellings: Callable[[str], Iterable[str]]
) -> set[str]:
    found: set[str] = set()
    for pattern in patterns:
        matches = {name for name in names if any(fnmatchcase(each, pattern) for each in spellings(name))}
        if names and not matches:
            raise ValueError(f"{option} {pattern} matches nothing. It is a glob pattern for names such as {names[0]}")
        found |= matches
    return found


def _spellings_of_url(url: str) -> Iterable[str]:
    return url, url.partition("?")[0]


def _spellings_of_domain(domain: str) -> Iterable[str]:
    """So that the port may be left out, and `*.example.com` includes example.com."""
    host = urlsplit(f"//{domain}").hostname or domain
    return domain, host, f".{host}"
