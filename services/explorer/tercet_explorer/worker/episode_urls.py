"""An OpenAI endpoint for each episode, inside the job's fork.

It runs on threads of its own, so that an agent that blocks the workflow's event loop still gets its answers.
"""

import json
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from tercet.errors import TercetError
from tercet.workflows.episodes import Episode, PromptTooLongError

_MAX_BODY_BYTES = 64 << 20


class EpisodeUrls:
    """Listens on loopback once a URL is asked for. Each has a random part, which is what keeps others out."""

    def __init__(self) -> None:
        self._server: _Server | None = None
        self._names: dict[Episode, str] = {}
        self._lock = threading.Lock()

    def of(self, episode: Episode) -> str:
        with self._lock:
            if not self._server:
                self._server = _Server(("127.0.0.1", 0), _Handler)
                self._server.episodes = {}
                threading.Thread(target=self._server.serve_forever, daemon=True).start()
            name = self._names.setdefault(episode, secrets.token_urlsafe(16))
            self._server.episodes[name] = episode
            return f"http://127.0.0.1:{self._server.server_port}/{name}/v1"

    def forget(self) -> None:
        """End every episode's URL."""
        with self._lock:
            self._names.clear()
            if self._server:
                self._server.episodes.clear()


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024
    episodes: dict[str, Episode]


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        if self._episode("models"):
            model = {"id": "policy", "object": "model", "created": 0, "owned_by": "tercet"}
            self._send(200, json.dumps({"object": "list", "data": [model]}))

    def do_POST(self) -> None:
        if not (episode := self._episode("chat/completions", "completions")):
            return
        try:
            if not 0 < (length := int(self.headers.get("content-length", 0))) <= _MAX_BODY_BYTES:
                raise ValueError(f"the body needs a length, of up to {_MAX_BODY_BYTES:,} bytes")
            if not isinstance(body := json.loads(self.rfile.read(length)), dict):
                raise ValueError("the body should be a JSON object")
            *chunks, whole = episode._take(body, *episode._ask(body).result())
        except (ValueError, RecursionError, TercetError) as error:
            self._refuse(400, str(error), "context_length_exceeded" if isinstance(error, PromptTooLongError) else None)
        except ConnectionError as error:
            self._refuse(503, str(error))
        else:
            events = "".join(f"data: {chunk}\n\n" for chunk in (*chunks, "[DONE]"))
            self._send(200, events, "text/event-stream") if chunks else self._send(200, whole)

    def log_message(self, format: str, *args: Any) -> None:
        """Not every request belongs in the worker's log."""

    def _episode(self, *routes: str) -> Episode | None:
        name, _, route = self.path.partition("?")[0].strip("/").partition("/v1/")
        if route not in routes or name not in self.server.episodes:
            self._refuse(404, "An episode's URL serves /chat/completions, /completions and /models.")
            return None
        return self.server.episodes[name]

    def _refuse(self, status: int, message: str, code: str | None = None) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self._send(status, json.dumps({"error": {"message": message, "type": kind, "param": None, "code": code}}))

    def _send(self, status: int, text: str, kind: str = "application/json") -> None:
        self.send_response(status)
        for name, value in (
            ("content-type", kind),
            ("content-length", len(body := text.encode())),
            ("x-should-retry", "false"),
        ):
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)
