"""A manifest as a real site on loopback, with the same tree, sizes and times, and Chromium to load it."""

import base64
import json
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from playwright.sync_api import Browser, Page, sync_playwright

from pagepush.manifest import Manifest, Resource
from pagepush.policies import Policy
from pagepush.query import link_headers
from pagepush.v1.policy_pb2 import Hint

_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-gpu"]
_GIF = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")
_MIME = {
    "document": "text/html",
    "stylesheet": "text/css",
    "script": "text/javascript",
    "image": "image/gif",
    "font": "font/woff2",
    "fetch": "application/json",
}
_WORK = "for (const end = performance.now() + {}; performance.now() < end;); self.worked = performance.now();"


@contextmanager
def chromium() -> Iterator[Browser]:
    if not (program := shutil.which("chromium")):
        raise FileNotFoundError("Chromium is needed: scripts/install-programs.sh chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_FLAGS, chromium_sandbox=os.geteuid() != 0)


class Site(ThreadingHTTPServer):
    """Each domain becomes DOMAIN.localhost, which browsers take to be loopback."""

    request_queue_size = 128

    def __init__(self, page: Manifest) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.page, self.links = page, dict[str, list[str]]()
        parts = [urlsplit(resource.url) for resource in page.resources]
        self.urls = [f"http://{part.hostname}.localhost:{self.server_port}{part.path}" for part in parts]
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def server_close(self) -> None:
        self.shutdown()
        super().server_close()

    def load(self, tab: Page, policy: Policy = ()) -> float:
        """Milliseconds until the last resource had arrived and the last script had run."""
        self.links = link_headers(
            Hint(kind=kind, source=self.urls[source], target=self.urls[target], type=self.page.resources[target].type)
            for kind, source, target in policy
        )
        tab.goto(self.urls[0])
        fetched = "performance.getEntriesByType('resource')"
        tab.wait_for_function(f"urls => urls.every(url => {fetched}.some(each => each.name == url))", arg=self.urls[1:])
        tab.wait_for_timeout(150)  # a preloaded script may be yet to run
        return float(tab.evaluate(f"Math.max(self.worked ?? 0, ...{fetched}.map(each => each.responseEnd))"))

    def body(self, resource: Resource) -> bytes:
        children = [self.page.resources[id] for id in self.page.children[resource.id]]
        if resource.type == "document":
            boxes = "".join(f"<p id=r{resource.id}>text</p>" for resource in self.page.resources)
            text = f"<!doctype html><link rel=icon href=data:,>{''.join(map(self._tag, children))}{boxes}"
        elif resource.type == "stylesheet":
            text = "".join(map(self._rule, sorted(children, key=lambda child: child.type != "stylesheet")))
        else:
            text = self._code(resource) if resource.type == "script" else ""
        return (_GIF if resource.type == "image" else text.encode()).ljust(resource.size)

    def _tag(self, child: Resource) -> str:
        tags = {"stylesheet": '<link rel=stylesheet href="{}">', "script": '<script src="{}"></script>'}
        return tags.get(child.type, '<img src="{}">').format(self.urls[child.id])

    def _rule(self, child: Resource) -> str:
        name, url = f"r{child.id}", f'url("{self.urls[child.id]}")'
        if child.type == "font":
            return f"@font-face {{font-family: {name}; src: {url}}} #{name} {{font-family: {name}}}"
        return f"@import {url};" if child.type == "stylesheet" else f"#{name} {{background: {url}}}"

    def _code(self, parent: Resource) -> str:
        code = _WORK.format(parent.cpu_ms)
        for child in (self.page.resources[id] for id in self.page.children[parent.id]):
            url = self.urls[child.id]
            if child.type == "fetch":
                code += f'fetch("{url}").then(reply => reply.text()).then(() => {{{self._code(child)}}});'
            else:
                tag = {"script": "script", "stylesheet": "link"}.get(child.type, "img")
                fields = json.dumps({"rel": "stylesheet", "href": url} if tag == "link" else {"src": url})
                code += f'document.head.append(Object.assign(document.createElement("{tag}"), {fields}));'
        return code


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: Site

    def handle(self) -> None:
        with suppress(ConnectionError):  # the tab was closed
            super().handle()

    def do_GET(self) -> None:
        if (url := f"http://{self.headers['Host']}{self.path}") not in self.server.urls:
            self.send_error(404)
            return
        resource = self.server.page.resources[self.server.urls.index(url)]
        time.sleep(resource.server_ms / 1000)
        body = self.server.body(resource)
        self.send_response(200)
        self.send_header("Content-Type", _MIME[resource.type])
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", f"max-age={resource.cache_s}")
        self.send_header("Access-Control-Allow-Origin", "*")
        for link in self.server.links.get(url, ()):
            self.send_header("Link", link)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass
