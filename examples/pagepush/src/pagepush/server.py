"""A trained model behind gRPC."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from pydantic import ValidationError

from pagepush import files
from pagepush.clients import Client
from pagepush.language import Phrasebook
from pagepush.manifest import MAX_BYTES, Manifest
from pagepush.model import Advisor
from pagepush.project import read_project, trained_model
from pagepush.simulator import load_ms
from pagepush.v1 import policy_pb2_grpc
from pagepush.v1.policy_pb2 import GetPolicyRequest, GetPolicyResponse

THREADS = 2
MAX_DETAIL_CHARS = 1000  # gRPC limits the size of an error's text
MAX_CALLS = 256  # under way or waiting; more get RESOURCE_EXHAUSTED


class PolicyService(policy_pb2_grpc.PolicyServiceServicer):
    def __init__(self, folder: Path) -> None:
        project = read_project(folder)
        self._pages = {page.url: page for page in project.pages}
        self._objective = project.objective
        self._advisor = Advisor(trained_model(folder))

    def GetPolicy(self, request: GetPolicyRequest, context: grpc.ServicerContext) -> GetPolicyResponse:
        if not request.manifest_json and request.page not in self._pages:
            context.abort(grpc.StatusCode.NOT_FOUND, f"The page {request.page!r:.200} is unknown. Send its manifest.")
        try:
            page, client = self._page_of(request), _client_of(request)
        except files.PagepushError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:MAX_DETAIL_CHARS])
        policy = self._advisor.policy(Phrasebook(page), client)
        response = GetPolicyResponse(
            load_ms=load_ms(page, client, policy, self._objective),
            load_ms_without_policy=load_ms(page, client, (), self._objective),
        )
        for action in policy:
            source, target = page.resources[action.source], page.resources[action.target]
            response.hints.add(kind=action.kind, source=source.url, target=target.url, type=target.type)
        return response

    def _page_of(self, request: GetPolicyRequest) -> Manifest:
        if not request.manifest_json:
            return self._pages[request.page]
        page = files.parse(Manifest, request.manifest_json, "The manifest")
        if request.page not in ("", page.url):
            raise files.PagepushError(f"The manifest is for {page.url}, not for {request.page!r}.")
        return page


def _client_of(request: GetPolicyRequest) -> Client:
    try:
        return Client(
            bandwidth_kbps=request.bandwidth_kbps,
            latency_ms=request.latency_ms,
            cpu_slowdown=request.cpu_slowdown if request.HasField("cpu_slowdown") else 1,
            cache_age_s=request.cache_age_s if request.HasField("cache_age_s") else None,
        )
    except ValidationError as error:
        raise files.PagepushError(files.explain(error)) from None


def start(folder: Path, address: str) -> tuple[grpc.Server, int]:
    """Serve the model in a project's folder. Returns the running server, and its port."""
    options = [("grpc.max_receive_message_length", MAX_BYTES), ("grpc.so_reuseport", 0)]
    server = grpc.server(ThreadPoolExecutor(THREADS), options=options, maximum_concurrent_rpcs=MAX_CALLS)
    policy_pb2_grpc.add_PolicyServiceServicer_to_server(PolicyService(folder), server)
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise files.PagepushError(f"Cannot listen on {address}. Is the port in use?") from None
    server.start()
    return server, port
