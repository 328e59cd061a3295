"""`tercet query`: serve mode's operations from a shell, through the explorer's gRPC service."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message

from tercet import run_folder
from tercet.errors import TercetError, did_you_mean
from tercet.net import rpc
from tercet.v1 import episodes_pb2, explorer_pb2
from tercet.v1.explorer_pb2_grpc import ExplorerServiceStub
from tercet_explorer.apis.bodies import parse
from tercet_explorer.apis.feedback import Commit, Feedback
from tercet_explorer.apis.openai import AnyRequest

OPERATIONS = ("chat", "complete", "feedback", "commit", "metrics", "models", "health")


def query(target: str, operation: str, body: str) -> Iterator[Any]:
    """Call one operation, and yield its answer as JSON data: in several chunks if the request asks for a stream."""
    if operation not in OPERATIONS:
        raise TercetError(
            f"The operation should be one of {', '.join(OPERATIONS)}.{did_you_mean(operation, OPERATIONS)}"
        )
    address = _address(target)
    body = body.encode(errors="replace").decode()  # a command line can hold bytes that are no text
    try:
        yield from _results(address, operation, body)
    except rpc.RefusedError as error:
        raise TercetError(str(error)) from None
    except grpc.RpcError as error:
        raise TercetError(f"{address} answered {error.code().name}: {error.details()}") from None


def _address(target: str) -> str:
    listing = Path(target) / run_folder.SERVICES
    if listing.is_file():
        services = json.loads(listing.read_text())
        if explorers := [str(service["address"]) for service in services if service["name"] == "explorer"]:
            return explorers[0]
    if not re.fullmatch(r"[^/]+:\d+", target):
        raise TercetError(
            f"'{target}' is neither the folder of a run that is being served nor an explorer's gRPC host:port."
        )
    return target


def _results(address: str, operation: str, body: str) -> Iterator[Any]:
    with rpc.blocking_channel(address) as channel:
        explorer = ExplorerServiceStub(channel)
        answer: Message
        match operation:
            case "chat" | "complete":
                yield from _complete(explorer, _as_body(body, chat=operation == "chat"))
                return
            case "feedback":
                fields = parse(Feedback, body or "{}").model_dump()
                answer = explorer.Feedback(episodes_pb2.FeedbackRequest(**fields))
            case "commit":
                fields = parse(Commit, body or "{}").model_dump()
                answer = explorer.Commit(episodes_pb2.CommitRequest(**fields))
            case "models":
                answer = explorer.ListModels(explorer_pb2.ListModelsRequest())
            case "metrics":
                metrics = explorer.GetMetrics(episodes_pb2.GetMetricsRequest()).metrics
                yield {key: int(value) for key, value in sorted(metrics.items())}
                return
            case _:
                if not rpc.is_serving(address, timeout_s=5):
                    raise TercetError(f"The explorer at {address} is not ready, or that is not its gRPC port.")
                yield {"status": "ok"}
                return
        yield rpc.as_json(answer)


def _as_body(body: str, *, chat: bool) -> str:
    if not body.strip():
        raise TercetError("Give a prompt, or OpenAI's request as JSON.")
    if body.lstrip().startswith("{"):
        return body
    return json.dumps({"messages": [{"role": "user", "content": body}]} if chat else {"prompt": body})


def _complete(explorer: ExplorerServiceStub, body: str) -> Iterator[Any]:
    if parse(AnyRequest, body).stream:
        for chunk in explorer.CompleteStream(explorer_pb2.CompleteStreamRequest(body_json=body)):
            yield json.loads(chunk.chunk_json)
    else:
        yield json.loads(explorer.Complete(explorer_pb2.CompleteRequest(body_json=body)).body_json)
