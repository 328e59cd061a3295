"""A container's health check: `python -m tercet.cli.health HOST:PORT`, or `... worker`. Exits with 0 if healthy."""

import os
import sys

import grpc
import redis
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tercet import rpc, streams
from tercet_explorer.jobs import worker_alive_key


def is_healthy(target: str) -> bool:
    try:
        if target == "worker":
            return bool(streams.connect_blocking(os.environ["TERCET_REDIS"]).exists(worker_alive_key()))
        with rpc.blocking_channel(target) as channel:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5)
        return bool(answer.status == health_pb2.HealthCheckResponse.SERVING)
    except (grpc.RpcError, redis.RedisError):
        return False


if __name__ == "__main__":
    sys.exit(not is_healthy(sys.argv[1]))
