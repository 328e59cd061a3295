"""The `pagepush` command. Each subcommand imports what it needs, since torch takes seconds."""

import json
import logging
import signal
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from pagepush import files
from pagepush.manifest import Manifest, read_manifest
from pagepush.project import Algorithm, Project, read_project, trained_model
from pagepush.simulator import Objective

HOST = "127.0.0.1"
PORT = 24450
STOP_GRACE_S = 5

app = typer.Typer(
    help="Learn which resources a web server should push or preload.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
ModelFolder = Annotated[Path, Argument(metavar="NAME", help="The model's folder.")]
Manifests = Annotated[list[Path] | None, Option("--manifest", help="One or more manifests, or folders of them.")]
MoreManifests = Annotated[list[Path] | None, Argument(hidden=True, metavar="MANIFEST")]  # what follows the first
Host = Annotated[str, Option(help="The server's name or address, without the port.")]
Port = Annotated[int, Option(min=0, max=65535, help="The server's port.")]


@app.command("import")
def import_(
    har: Annotated[Path, Argument(metavar="FILE.har")],
    out: Annotated[Path, Option("--output", "-o", help="The manifest to write.")],
    trainable: Annotated[
        list[str] | None, Option(help="The domains that you control. Default: the page's, and its subdomains.")
    ] = None,
    above_fold: Annotated[list[str] | None, Option(help="More URLs that are above the fold.")] = None,
    skip: Annotated[list[str] | None, Option(help="URLs to leave out.")] = None,
) -> None:
    """Make a manifest from a browser's HAR file. Domains and URLs are glob patterns, and may be repeated."""
    from pagepush.har import import_har

    page = import_har(har, trainable or (), above_fold or (), skip or ())
    if out.exists() and out.samefile(har):
        raise files.PagepushError(f"The manifest would replace {har}. Give -o another name.")
    files.write(page, out)
    print(f"{out}: {len(page.resources)} resources from {len(page.groups)} domains, for {page.url}")
    print(f"Trainable: {', '.join(group.domain for group in page.groups if group.trainable)}")


@app.command()
def train(
    name: ModelFolder,
    manifests: Manifests = None,
    more: MoreManifests = None,
    algorithm: Algorithm = "grpo",
    objective: Annotated[Objective, Option(help="What should load sooner.")] = "page",
    workers: Annotated[int, Option(min=1, max=256, help="Processes that run the simulator.")] = 2,
    steps: Annotated[int | None, Option(min=1, help="Default: as in the folder's config.yaml, 600 at first.")] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1)] = 0,
) -> None:
    """Train a model through `tercet run`. The same command resumes it."""
    from pagepush.train import train

    if not manifests:
        raise files.PagepushError("Name the pages to train on, with --manifest.")
    pages = _read([*manifests, *(more or ())])
    project = Project(format=1, algorithm=algorithm, objective=objective, seed=seed, pages=pages)
    overrides = [f"rollout.workers={workers}"]
    if steps:
        overrides.append(f"steps={steps}")
    train(name, project, overrides)


@app.command()
def evaluate(
    name: ModelFolder,
    manifests: Manifests = None,
    more: MoreManifests = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Compare a model with fixed rules, for held-out clients. Without --manifest, on the pages it was trained on."""
    project, folder = read_project(name), trained_model(name)
    pages = _read([*(manifests or ()), *(more or ())]) or project.pages
    from pagepush.clients import clients
    from pagepush.evaluate import evaluate
    from pagepush.model import Advisor

    results = evaluate(Advisor(folder), pages, project.objective)
    if as_json:
        print(json.dumps({"simulated": True, "objective": project.objective, "policies": results}, indent=2))
        return
    held_out = clients(held_out=True)
    print(f"Simulated means ({project.objective}). Pages: {len(pages)}. Held-out clients: {len(held_out)}.")
    print(f"{'policy':<20}{'load time':>12}{'gain':>8}")
    for policy, result in results.items():
        print(f"{policy:<20}{result['load_ms']:>9,.0f} ms{result['gain']:>8.1%}")


@app.command()
def serve(name: ModelFolder, host: Host = HOST, port: Port = PORT) -> None:
    """Answer GetPolicy over gRPC, until stopped."""
    from pagepush.server import start

    server, port = start(name, _address(host, port))
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: server.stop(grace=STOP_GRACE_S))
    print(f"Serving {name} on {_address(host, port)}", flush=True)
    server.wait_for_termination()


@app.command()
def query(
    manifest: Annotated[Path, Option(help="The page.")],
    bandwidth: Annotated[float, Option("--bandwidth", "-b", help="In kbit/s.")],
    latency: Annotated[float, Option("--latency", "-l", help="A round trip, in ms.")],
    cpu_slowdown: Annotated[float, Option("--cpu-slowdown", "-s", help="Against the recording machine.")] = 1,
    cache_age: Annotated[float | None, Option(help="Seconds since the last visit. Default: a first visit.")] = None,
    host: Host = HOST,
    port: Port = PORT,
    form: Annotated[Literal["json", "link"], Option("--format", help="JSON, or Link headers.")] = "json",
) -> None:
    """Ask `pagepush serve` for a policy."""
    from google.protobuf.json_format import MessageToJson

    from pagepush.query import ask, link_headers
    from pagepush.v1.policy_pb2 import GetPolicyRequest

    page = read_manifest(manifest)
    request = GetPolicyRequest(
        page=page.url,
        manifest_json=page.model_dump_json(),
        bandwidth_kbps=bandwidth,
        latency_ms=latency,
        cpu_slowdown=cpu_slowdown,
        cache_age_s=cache_age,
    )
    response = ask(_address(host, port), request)
    if form == "json":
        print(MessageToJson(response, preserving_proto_field_name=True, always_print_fields_with_no_presence=True))
        return
    for source, links in link_headers(response.hints).items():
        print(f"# {source}")
        for link in links:
            print(f"Link: {link}")


@app.command()
def cluster(
    folder: Annotated[Path, Argument(metavar="DIR")],
    threshold: Annotated[float, Option(min=0, help="The most edits between two pages, for each resource.")] = 0.3,
) -> None:
    """Group the manifests in a folder by tree edit distance, and print each URL's cluster."""
    from pagepush.cluster import cluster

    print(json.dumps(cluster(_read([folder]), threshold), indent=2))


def _read(paths: list[Path]) -> tuple[Manifest, ...]:
    """Read manifests, each named by its file or by a folder that holds it."""
    found: list[Path] = []
    for path in paths:
        inside = [file for file in sorted(path.glob("[!.]*")) if file.suffix.lower() == ".json"]
        if path.is_dir() and not inside:
            raise files.PagepushError(f"{path} has no .json manifests.")
        found += inside or [path]
    return tuple(map(read_manifest, found))


def _address(host: str, port: int) -> str:
    """A host and a port as gRPC takes them, with brackets around an IPv6 address."""
    if host.count(":") == 1:
        raise files.PagepushError(f"--host {host} has a port in it. Give that as --port.")
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def main() -> None:
    logging.basicConfig(format="warning: %(message)s")
    try:
        app()
    except (files.PagepushError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
