"""What we read of a HAR file, as Chrome, Firefox, Safari and Playwright write it."""

import re
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urldefrag, urljoin

from pydantic import AwareDatetime, BaseModel, Field, model_validator

from pagepush.manifest import Type

_BY_PURPOSE: dict[str, Type] = {
    **{name: name for name in ("document", "stylesheet", "script", "image", "font", "fetch")},
    "iframe": "document",
    "style": "stylesheet",
    "xhr": "fetch",
    "empty": "fetch",
}
_BY_MIME: dict[str, Type] = {
    "image/": "image",
    "html": "document",
    "css": "stylesheet",
    "script": "script",
    "font": "font",
}


class _Part(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _null_is_missing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


class _Header(_Part):
    name: str
    value: str = ""


class _Message(_Part):
    headers: list[_Header] = []

    def header(self, name: str) -> str:
        return ", ".join(header.value for header in self.headers if header.name.lower() == name)


class _Request(_Message):
    method: str
    url: str


class _Content(_Part):
    size: int = 0
    mime_type: str = Field("", alias="mimeType")
    text: str = ""


class _Response(_Message):
    status: int = 0
    content: _Content = _Content()
    body_size: int = Field(0, alias="bodySize")
    transfer_size: int = Field(0, alias="_transferSize")
    redirect: str = Field("", alias="redirectURL")


class _Timings(_Part):
    wait: float = 0
    connect: float = 0  # with `ssl` in it; either is -1 if there was none
    ssl: float = 0


class Entry(_Part):
    """One request and its response."""

    started: AwareDatetime = Field(alias="startedDateTime")
    time: float = Field(0, ge=-1, le=1e9)
    pageref: str | None = None
    request: _Request
    response: _Response = _Response()
    timings: _Timings = _Timings()
    initiator: Any = Field(None, alias="_initiator")
    resource_type: str = Field("", alias="_resourceType")
    from_cache: Any = Field(None, alias="_fromCache")
    fetch_type: str = Field("", alias="_fetchType")

    @property
    def url(self) -> str:
        return _plain(self.request.url)

    @property
    def redirects_to(self) -> str | None:
        return _plain(urljoin(self.url, self.response.redirect)) if self.response.redirect else None

    @property
    def destination(self) -> str:
        return self.request.header("sec-fetch-dest")

    @property
    def type(self) -> Type:
        """What the browser says that it wanted, or else a guess from the MIME type."""
        mime = self.response.content.mime_type.lower()
        guess: Type = next((name for part, name in _BY_MIME.items() if part in mime), "fetch")
        return _BY_PURPOSE.get(self.resource_type) or _BY_PURPOSE.get(self.destination) or guess

    @property
    def is_part_of_a_load(self) -> bool:
        """Whether it succeeded, and is neither streamed media nor a prefetch for another page."""
        is_media = self.resource_type == "media" or self.response.content.mime_type.startswith(("video/", "audio/"))
        is_prefetch = "prefetch" in self.request.header("sec-purpose") + self.resource_type
        fetched = self.request.method == "GET" and self.response.status in (200, 206, 304)
        return fetched and self.url.startswith(("http://", "https://")) and not is_media and not is_prefetch

    @property
    def was_cached(self) -> bool:
        return bool(self.from_cache) or "Cache" in self.fetch_type or self.response.status == 304

    @property
    def size(self) -> int:
        """The bytes on the wire if they were recorded, or else those of the content."""
        response = self.response
        if not self.was_cached:
            for size in (response.transfer_size, response.body_size):
                if size > 0:
                    return size
        return max(0, response.content.size)

    @property
    def askers(self) -> list[str]:
        """The URLs in DevTools' initiator, nearest first."""
        initiator = self.initiator if isinstance(self.initiator, dict) else {}
        urls = [initiator.get("url")]
        stack = initiator.get("stack")
        while isinstance(stack, dict):
            frames = stack.get("callFrames", [])
            if not isinstance(frames, list):
                break
            urls += [frame.get("url") for frame in frames if isinstance(frame, dict)]
            stack = stack.get("parent")  # what scheduled an asynchronous call
        return [_plain(url) for url in urls if isinstance(url, str)]

    @property
    def cache_s(self) -> int:
        """How long the response may be cached, by `Cache-Control` or else by `Expires`."""
        header = self.response.header
        control = header("cache-control").lower()
        if "no-store" in control or "no-cache" in control:
            return 0
        if found := re.search(r'\bmax-age="?(\d{1,12})', control):
            return int(found[1])
        try:
            life = parsedate_to_datetime(header("expires")) - parsedate_to_datetime(header("date"))
        except (ValueError, TypeError):
            return 0
        return max(0, int(life.total_seconds()))


class _PageTimings(_Part):
    on_load: float = Field(-1, alias="onLoad", le=1e9)


class _Page(_Part):
    id: str = ""
    timings: _PageTimings = Field(_PageTimings(), alias="pageTimings")


class Log(_Part):
    pages: list[_Page] = []
    entries: list[Entry]


class Har(_Part):
    log: Log


def _plain(url: str) -> str:
    """A URL without its fragment or any space."""
    return urldefrag(url).url.replace(" ", "%20")
