# `docker compose up` trains the demo. docs/docker.md shows how to train your own project.
name: tercet

x-service: &service
  build: .
  # Output belongs to this user.
  user: "${HOST_UID:-1000}:${HOST_GID:-1000}"
  init: true
  # A finished run exits with 0 and stays down.
  restart: on-failure:5
  working_dir: /project
  volumes:
    - ${PROJECT:-./examples/addition}:/project
    - cache:/cache
  environment:
    TERCET_REDIS: redis://redis:6379
    TERCET_BUFFER: buffer:50051
    TERCET_PACKAGES: /cache/packages
    HF_HOME: /cache/huggingface
    HF_TOKEN: ${HF_TOKEN:-}
  # Only Redis: the services wait for each other, and after a finished run the buffer exits too soon to be healthy.
  depends_on:
    redis: {condition: service_healthy}

x-health: &health
  interval: 15s
  timeout: 10s
  retries: 4
  start_period: 5m

services:
  redis:
    image: redis:7.4-alpine
    command: [redis-server, --save, "", --port, "6379", --bind, 0.0.0.0]
    user: redis
    restart: on-failure:5
    healthcheck:
      test: [CMD, redis-cli, -p, "6379", ping]
      interval: 2s
      timeout: 5s
      retries: 15

  buffer:
    <<: *service
    command: [tercet, buffer, "${CONFIG:-config.yaml}", --listen, "0.0.0.0:50051", --stop-redis]
    healthcheck:
      <<: *health
      test: [CMD, python, -m, tercet.cli.health, "127.0.0.1:50051"]

  trainer:
    <<: *service
    command: [tercet, trainer, "${CONFIG:-config.yaml}", --listen, "0.0.0.0:50052"]
    healthcheck:
      <<: *health
      test: [CMD, python, -m, tercet.cli.health, "127.0.0.1:50052"]

  explorer:
    <<: *service
    command: [tercet, explorer, "${CONFIG:-config.yaml}", --listen, "0.0.0.0:50053"]
    healthcheck:
      <<: *health
      test: [CMD, python, -m, tercet.cli.health, "127.0.0.1:50053"]

  worker:
    <<: *service
    command: [tercet, worker, "${CONFIG:-config.yaml}"]
    deploy: {replicas: 2}
    healthcheck:
      <<: *health
      test: [CMD, python, -m, tercet.cli.health, worker]

volumes:
  cache:
