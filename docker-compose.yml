# `docker compose up` trains the demo, and `docker compose up serve` serves the agent example.
# docs/docker.md shows how to use your own project.
name: tercet

x-environment: &environment
  TERCET_REDIS: redis://redis:6379
  TERCET_BUFFER: buffer:50051
  TERCET_TOKEN_FILE: /secrets/token
  TERCET_PACKAGES: /cache/packages
  TERCET_SHARED_MEMORY: /weights
  TERCET_NOTICES: /notices/train
  HF_HOME: /cache/huggingface
  HF_TOKEN: ${HF_TOKEN:-}
  HF_HUB_OFFLINE: ${HF_HUB_OFFLINE:-0}

x-service: &service
  build: .
  # From root, the entry point changes to the owner of the project folder.
  user: "${HOST_UID:-0}:${HOST_GID:-${HOST_UID:-0}}"
  init: true
  # This is for a container that is killed. When the run ends, well or not, a service exits with 0 and stays down.
  restart: on-failure:5
  # `up` shows the `progress` service. `docker compose logs NAME` shows the others.
  attach: false
  working_dir: /project
  volumes:
    - ${PROJECT:-./examples/addition}:/project
    - cache:/cache
    - weights:/weights
    - notices:/notices
    - secrets:/secrets:ro
  environment: *environment
  # No other service: they wait for each other, and after a finished run the buffer exits too soon to be healthy.
  depends_on: &stores
    redis: {condition: service_healthy}
    postgres: {condition: service_healthy, required: false}

x-serve-service: &serve-service
  <<: *service
  profiles: [serve]
  networks: [serve]
  restart: on-failure
  volumes:
    - ${SERVE_PROJECT:-./examples/agent}:/project
    - cache:/cache
    - weights:/weights
    - notices:/notices
    - serve-secrets:/secrets:ro
  environment:
    <<: *environment
    TERCET_REDIS: redis://serve-redis:6379
    TERCET_BUFFER: serve-buffer:50051
    TERCET_NOTICES: /notices/serve
  depends_on:
    serve-redis: {condition: service_healthy}

x-health: &health
  interval: 15s
  timeout: 10s
  retries: 4
  start_period: 5m

services:
  redis: &redis
    image: redis:7.4-alpine
    # It starts first, so it leaves the token for the others: yours, or a random one that it keeps.
    # The time of that file tells this `up` from the one before.
    command:
      - sh
      - -ec
      - |
        if [ -n "$$TERCET_TOKEN" ] || [ ! -s /data/token ]; then
          printf %s "$${TERCET_TOKEN:-$$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')}" > /data/token
        fi
        touch /data/token
        exec redis-server --save "" --port 6379 --bind 0.0.0.0 --requirepass "$$(cat /data/token)"
    environment:
      TERCET_TOKEN: ${TERCET_TOKEN:-}
    volumes: [secrets:/data]
    user: redis
    attach: false
    restart: on-failure:5
    healthcheck:
      test: [CMD, sh, -c, 'REDISCLI_AUTH="$$(cat /data/token)" redis-cli -p 6379 ping | grep -q PONG']
      interval: 2s
      timeout: 5s
      retries: 15

  buffer:
    <<: *service
    command:
      - tercet
      - buffer
      - ${CONFIG:-config.yaml}
      - &ledger ${POSTGRES:+buffer.url=postgresql://postgres@/postgres?host=/run/postgresql}
      - --listen
      - 0.0.0.0:50051
    volumes: &ledger-volumes
      - ${PROJECT:-./examples/addition}:/project
      - cache:/cache
      - weights:/weights
      - notices:/notices
      - secrets:/secrets:ro
      - postgres-socket:/run/postgresql
    healthcheck: &buffer-health
      <<: *health
      test: [CMD, python, -P, -m, tercet.cli.health, "127.0.0.1:50051"]

  # It exits last: with 0 if the run has finished, and otherwise with 2 and the cause.
  progress:
    <<: *service
    command: [progress, "${CONFIG:-config.yaml}", *ledger]
    attach: true
    restart: "no"
    volumes: *ledger-volumes
    environment:
      <<: *environment
      TERCET_HOST_PROJECT: ${PROJECT:-./examples/addition}

  # POSTGRES=1 docker compose --profile postgres up
  postgres:
    image: postgres:17-alpine
    profiles: [postgres]
    # It has no network and no password: only the buffer and `progress` have its socket.
    network_mode: none
    environment: {POSTGRES_HOST_AUTH_METHOD: trust}
    entrypoint: [sh, /until-the-end.sh, docker-entrypoint.sh]
    command: [postgres]
    volumes:
      - postgres:/var/lib/postgresql/data
      - postgres-socket:/var/run/postgresql
      - ./docker/until-the-end.sh:/until-the-end.sh:ro
      - notices:/notices:ro
      - secrets:/secrets:ro
    depends_on:
      redis: {condition: service_healthy}
    restart: on-failure:5
    healthcheck:
      # The server that sets a new database up listens on the socket only.
      test: [CMD, pg_isready, --host=127.0.0.1]
      interval: 2s
      retries: 60

  trainer:
    <<: *service
    command: [tercet, trainer, "${CONFIG:-config.yaml}", --listen, "0.0.0.0:50052"]
    healthcheck: &trainer-health
      <<: *health
      test: [CMD, python, -P, -m, tercet.cli.health, "127.0.0.1:50052"]

  explorer:
    <<: *service
    command: [tercet, explorer, "${CONFIG:-config.yaml}", --listen, "0.0.0.0:50053"]
    healthcheck: &explorer-health
      <<: *health
      test: [CMD, python, -P, -m, tercet.cli.health, "127.0.0.1:50053"]

  worker:
    <<: *service
    command: [tercet, worker, "${CONFIG:-config.yaml}"]
    deploy: {replicas: 2}
    healthcheck:
      <<: *health
      test: [CMD, python, -P, -m, tercet.cli.health, worker]

  serve:
    <<: *serve-service
    command:
      [tercet, explorer, "${CONFIG:-config.yaml}", mode=serve, serve.host=0.0.0.0, serve.port=8000, --listen, "0.0.0.0:50053"]
    attach: true
    ports: ["${SERVE_ADDRESS:-127.0.0.1:8000}:8000"]
    healthcheck: *explorer-health
    depends_on:
      serve-redis: {condition: service_healthy}
      serve-buffer: {condition: service_started}
      serve-trainer: {condition: service_started}

  serve-redis:
    <<: *redis
    profiles: [serve]
    networks: [serve]
    restart: on-failure
    volumes: [serve-secrets:/data]

  serve-buffer:
    <<: *serve-service
    command: [tercet, buffer, "${CONFIG:-config.yaml}", mode=serve, --listen, "0.0.0.0:50051"]
    healthcheck: *buffer-health

  serve-trainer:
    <<: *serve-service
    command: [tercet, trainer, "${CONFIG:-config.yaml}", mode=serve, --listen, "0.0.0.0:50052"]
    healthcheck: *trainer-health

networks:
  serve:

volumes:
  cache:
  # How the containers tell each other that the run has ended, and why.
  notices:
    driver_opts: {type: tmpfs, device: tmpfs, o: "mode=1777,size=64m"}
  postgres:
  postgres-socket:
  secrets:
  serve-secrets:
  # Versions of the weights, in memory. A container's own /dev/shm is small, and no other container sees it.
  weights:
    driver_opts: {type: tmpfs, device: tmpfs, o: "mode=1777,size=${WEIGHTS_MEMORY:-50%}"}
