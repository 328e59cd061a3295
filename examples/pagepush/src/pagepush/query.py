"""Ask a server for a policy, and put it as a web server needs it."""

from collections import defaultdict
from collections.abc import Iterable
from urllib.parse import quote

import grpc

from pagepush.files import PagepushError
from pagepush.manifest import MAX_BYTES
from pagepush.v1.policy_pb2 import GetPolicyRequest, GetPolicyResponse, Hint
from pagepush.v1.policy_pb2_grpc import PolicyServiceStub

TIMEOUT_S = 30
# Fonts and fetches are CORS requests, and a preload that is not one would be fetched twice.
_DESTINATIONS = {"stylesheet": "style", "font": "font; crossorigin", "fetch": "fetch; crossorigin"}


def ask(address: str, request: GetPolicyRequest) -> GetPolicyResponse:
    with grpc.insecure_channel(address, options=[("grpc.max_receive_message_length", MAX_BYTES)]) as channel:
        try:
            return PolicyServiceStub(channel).GetPolicy(request, timeout=TIMEOUT_S)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                raise PagepushError(f"Nothing answers at {address}. Is `pagepush serve` running?") from None
            raise PagepushError(error.details()) from None


def link_headers(hints: Iterable[Hint]) -> dict[str, list[str]]:
    """Hints as Link headers, by the URL whose response should carry them.

    Servers that can push do so for a link that lacks `nopush`.
    """
    headers = defaultdict(list)
    for hint in hints:
        target = quote(hint.target, safe="%/:?#[]@!$&'()*+,;=~|^{}")
        link = f"<{target}>; rel=preload; as={_DESTINATIONS.get(hint.type, hint.type)}"
        headers[hint.source].append(link if hint.kind == "push" else f"{link}; nopush")
    return headers
