FROM python:3.11-slim-bookworm

RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libjemalloc2 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home tercet \
    && install -d -m 1777 /cache

WORKDIR /opt/tercet
COPY constraints.txt ./
# The largest download gets a layer of its own, so that a change to the source does not repeat it.
RUN pip install --no-cache-dir --constraint constraints.txt torch
COPY pyproject.toml README.md LICENSE ./
COPY src src
COPY services services
COPY examples/addition examples/addition
RUN pip install --no-cache-dir --constraint constraints.txt '.[postgres]'
COPY docker/entrypoint.sh /usr/local/bin/tercet-entrypoint

# Compose runs the image as the host's user, who has no name or home in it.
ENV HOME=/tmp \
    USER=tercet \
    PYTHONDONTWRITEBYTECODE=1 \
    LD_PRELOAD=libjemalloc.so.2 \
    MALLOC_CONF=oversize_threshold:0,dirty_decay_ms:-1,muzzy_decay_ms:-1,lg_extent_max_active_fit:40,thp:always
USER tercet
WORKDIR /project
ENTRYPOINT ["tercet-entrypoint"]
CMD ["tercet", "--help"]
