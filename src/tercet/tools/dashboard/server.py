"""`tercet ui`: a page, and the JSON behind it, on loopback."""

import os
import socket
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from tercet.errors import LocalError, TercetError, first_line
from tercet.net import http_server
from tercet.net.service import listen
from tercet.tools.dashboard.index import Filters
from tercet.tools.dashboard.runs import Run

MAX_RUNS = 32
DEFAULT_PORT = 8750
_STATIC = Path(__file__).with_name("static")
# Even if text were ever taken for markup, it could neither run nor load anything.
_POLICY = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}


def make_app(runs: Sequence[Run]) -> Starlette:
    def route(name: str, answer: Callable[[Run, dict[str, str]], Any]) -> Route:
        def handle(request: Request) -> Response:
            try:
                query = {key: value for key, value in request.query_params.items() if value}
                return JSONResponse(answer(runs[request.path_params["run"]], query))
            except (LookupError, ValueError, OverflowError, TercetError) as error:
                return JSONResponse({"error": first_line(error)}, 404 if isinstance(error, LookupError) else 400)

        return Route(f"/api/runs/{{run:int}}/{name}", handle)

    routes = [
        Route("/", lambda _: FileResponse(_STATIC / "index.html", headers=_POLICY)),
        Route("/api/runs", lambda _: JSONResponse([run.name for run in runs])),
        route("summary", lambda run, _: run.summary()),
        route("curves", lambda run, _: run.curves()),
        route("timeline", lambda run, query: run.timeline(int(query["last"]) if "last" in query else None)),
        route("rollouts", lambda run, query: run.rollouts.search(Filters.model_validate(query))),
        route("group", lambda run, query: run.rollouts.group(int(query["serial"]))),
        Mount("/static", StaticFiles(directory=_STATIC)),
    ]
    # Another site's page could otherwise read this one, by giving its own name this address.
    return Starlette(routes=routes, middleware=[Middleware(TrustedHostMiddleware, ["127.0.0.1", "localhost"])])


class Dashboard:
    """Making one opens the runs and takes the port. Without a `port`, it takes the default one or any that is free."""

    def __init__(self, run_dirs: Sequence[Path], port: int | None) -> None:
        paths = list(dict.fromkeys(run_dir.resolve() for run_dir in run_dirs))
        if len(paths) > MAX_RUNS:
            raise TercetError(f"The dashboard shows up to {MAX_RUNS} runs at once.")
        parent = os.path.commonpath([path.parent for path in paths])
        self._runs = [Run(path, str(path.relative_to(parent))) for path in paths]
        self._listener = _listen_on_loopback(port)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}/"

    def serve(self) -> None:
        """Answer requests until Ctrl-C."""
        # The first page of rollouts is then ready when it is asked for.
        threading.Thread(target=self._runs[0].rollouts.search, args=[Filters()], daemon=True).start()
        http_server.serve_until_interrupted(make_app(self._runs), self._listener)


def _listen_on_loopback(port: int | None) -> socket.socket:
    try:
        return listen("127.0.0.1", DEFAULT_PORT if port is None else port)
    except LocalError:
        if port:
            raise TercetError(f"Port {port} is taken. Choose another with --port.") from None
        return listen("127.0.0.1", 0)
