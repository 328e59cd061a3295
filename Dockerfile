FROM python:3.11-slim-bookworm

# gcc is for torch.compile, bubblewrap for the `code` reward, and Redis for `tercet run` outside Compose.
RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap gcc libc6-dev libjemalloc2 redis-server \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home tercet \
    && install -d -o tercet -g tercet /project \
    && install -d -m 1777 /cache

WORKDIR /opt/tercet
COPY constraints.txt docker/install-torch.sh ./
# The largest download gets a layer of its own, so that a change to the source does not repeat it.
ARG TORCH=cpu
RUN sh install-torch.sh "$TORCH"
COPY pyproject.toml README.md LICENSE ./
COPY src src
COPY services services
COPY examples/addition examples/addition
RUN pip install --no-cache-dir --constraint constraints.txt '.[postgres]'
COPY docker/entrypoint.sh /usr/local/bin/tercet-entrypoint

# The entry point changes from root to the project folder's owner, who has no name or home in the image.
ENV HOME=/tmp \
    USER=tercet \
    HF_HOME=/cache/huggingface \
    TERCET_PACKAGES=/cache/packages \
    PYTHONDONTWRITEBYTECODE=1 \
    LD_PRELOAD=libjemalloc.so.2 \
    MALLOC_CONF=oversize_threshold:0,dirty_decay_ms:-1,muzzy_decay_ms:-1,lg_extent_max_active_fit:40,thp:always
WORKDIR /project
ENTRYPOINT ["tercet-entrypoint"]
CMD ["tercet", "--help"]
