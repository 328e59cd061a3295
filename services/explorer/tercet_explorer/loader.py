"""Get a version into the engines, or have it rebuilt if it is lost."""

import asyncio
import logging
from collections import Counter

from tercet.v1.common_pb2 import Snapshot
from tercet.weights.roads import VersionGoneError, Versions
from tercet_explorer.engine.base import Engine
from tercet_explorer.engine.pool import Engines
from tercet_explorer.fetching import ask_to_rebuild

log = logging.getLogger(__name__)

POLL_S = 1.0  # between asking the buffer for a version or work, in case the trainer's notice was lost
MAX_FAILURES = 3  # to open one version of which the trainer has a sound copy


class Loader:
    def __init__(self, engines: Engines, versions: Versions, buffer: str) -> None:
        self._engines, self._versions, self._buffer = engines, versions, buffer
        self._failures: Counter[str] = Counter()

    async def load(self, weights: Snapshot, only: Engine | None = None) -> bool:
        """Have the engines, or `only` one, hold a version.

        Returns False if it is gone. Ask the buffer again then: it is being rebuilt, or is not needed.
        """
        if self._engines.hold(weights.step, only):
            return True
        was_here = self._versions.is_here(weights)
        try:
            await self._engines.load(weights, only)
        except Exception as error:
            was_deleted_meanwhile = was_here and not self._versions.is_here(weights)
            if not (isinstance(error, VersionGoneError) or was_deleted_meanwhile):
                raise
            is_whole_at_trainer = await asyncio.to_thread(ask_to_rebuild, self._buffer, weights)
            if is_whole_at_trainer:
                self._failures[weights.folder] += 1
            if self._failures[weights.folder] >= MAX_FAILURES:
                raise
            log.info("Waiting for version %d: %s", weights.step, error)
            return False
        return True
