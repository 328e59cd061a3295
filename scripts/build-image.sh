#!/bin/sh
# Build the Dockerfile as `tercet-test`, with `docker` or `buildah`.
#
# buildah asks no registry. It uses the Dockerfile's base if you have pulled that, and otherwise makes a stand-in
# from Debian's packages, for which it must be root.
set -eu

IMAGE=tercet-test
STAND_IN=localhost/tercet-test-base

has_image() { buildah inspect --type image "$1" >/dev/null 2>&1; }

make_stand_in() {
  echo "Making a stand-in for the base image with debootstrap"
  container=$(buildah from scratch)
  trap 'buildah rm "$container" >/dev/null' EXIT
  debootstrap --variant=minbase bookworm "$(buildah mount "$container")"
  buildah run --isolation chroot "$container" sh -ec '
    export DEBIAN_FRONTEND=noninteractive
    apt-get update
    apt-get install -y --no-install-recommends ca-certificates libpython3.11-dev python3.11-venv
    apt-get clean
    python3.11 -m venv /usr/local'
  buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
  buildah commit --quiet "$container" "$STAND_IN"
}

with_buildah() {
  base=$(sed -n 's/^FROM //p' Dockerfile)
  if ! has_image "$base"; then
    base=$STAND_IN
    has_image "$base" || make_stand_in
  fi
  # The build finds packages where this host's pip does: it sees those settings, and the paths that they name.
  settings=$(mktemp)
  echo "[global]" >"$settings"
  set -- --volume "$settings:/etc/pip.conf:ro"
  for key in index-url find-links cert; do
    value=$(pip config list | sed -n "s/^global\.$key='\(.*\)'$/\1/p")
    [ -z "$value" ] || echo "$key = $value" >>"$settings"
    for place in $value; do
      path=${place#file://}
      [ ! -e "$path" ] || set -- "$@" --volume "$path:$path:ro"
    done
  done
  buildah bud --isolation chroot --layers --pull-never --from "$base" --tag "$IMAGE" "$@" .
  rm "$settings"
}

case "$1" in
  docker) docker build --tag "$IMAGE" . ;;
  buildah) with_buildah ;;
  *) echo "error: ENGINE should be docker or buildah, not '$1'." >&2; exit 2 ;;
esac
