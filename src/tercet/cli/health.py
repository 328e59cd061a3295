"""A container's health check: `python -m tercet.cli.health HOST:PORT`, or `... worker`. Exits with 0 if healthy."""

import os
import sys

import redis

from tercet.cli.main import DEFAULT_REDIS
from tercet.net import rpc, streams
from tercet_explorer.jobs import worker_alive_key


def is_healthy(target: str) -> bool:
    if target != "worker":
        return rpc.is_serving(target, timeout_s=5)
    try:
        return bool(streams.connect_blocking(os.environ.get("TERCET_REDIS", DEFAULT_REDIS)).exists(worker_alive_key()))
    except redis.RedisError:
        return False


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m tercet.cli.health HOST:PORT|worker")
    sys.exit(not is_healthy(sys.argv[1]))
