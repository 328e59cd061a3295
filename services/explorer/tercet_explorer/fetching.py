"""Download the trainer's folders, for an explorer that cannot see the run folder."""

import logging
import time
from pathlib import Path

import grpc

from tercet import folders, rpc
from tercet.errors import TercetError
from tercet.v1.buffer_pb2 import GetStatusRequest
from tercet.v1.buffer_pb2_grpc import BufferServiceStub
from tercet.v1.trainer_pb2 import FetchRequest
from tercet.v1.trainer_pb2_grpc import TrainerServiceStub

log = logging.getLogger(__name__)


def fetch(buffer: str, name: str, out: Path) -> None:
    """Blocks. The caller checks the result against its manifest."""
    out.mkdir()
    _fetch_file(buffer, name, folders.MANIFEST, out)
    for file in folders.checksums(out):
        _fetch_file(buffer, name, folders.checked_name(file), out)
    log.info("Fetched %s from the trainer: %d bytes", name, sum(folders.sizes(out).values()))


def _fetch_file(buffer: str, name: str, file: str, out: Path) -> None:
    """Goes on where it was, across a partition or a restart of the trainer, which may then be elsewhere."""
    (out / file).parent.mkdir(parents=True, exist_ok=True)
    last_news = time.monotonic()
    with (out / file).open("wb") as target:
        while True:
            try:
                with rpc.blocking_channel(buffer) as channel:
                    trainer = BufferServiceStub(channel).GetStatus(GetStatusRequest(), timeout=5).trainer
                with rpc.blocking_channel(trainer) as channel:
                    request = FetchRequest(folder=name, file=file, offset=target.tell())
                    for part in TrainerServiceStub(channel).Fetch(request):
                        target.write(part.data)
                        last_news = time.monotonic()
                return
            except grpc.RpcError as error:
                if error.code() not in rpc.TRANSIENT or time.monotonic() - last_news > rpc.RECONNECT_TIMEOUT_S:
                    raise TercetError(
                        f"{name} is not in this explorer's run folder, and the trainer did not send it: "
                        f"{error.details()}"
                    ) from None
                log.info("Waiting for the trainer, to fetch %s: %s", name, error.details())
                time.sleep(0.5)
