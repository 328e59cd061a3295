#!/bin/sh
# Install the project's requirements.txt, once for all services and for every later start, then run the command.
set -eu

if [ ! -w . ]; then
  echo "error: user $(id -u) cannot write to the project folder. Set HOST_UID and HOST_GID to its owner's." >&2
  exit 2
fi

if [ -f requirements.txt ]; then
  packages="$TERCET_PACKAGES/$( (cat requirements.txt; python --version) | sha256sum | cut -c1-16)"
  mkdir -p "$packages"
  (
    flock 9
    if [ ! -e "$packages/installed" ]; then
      python -m pip install --quiet --no-cache-dir --no-warn-script-location --prefix "$packages" -r requirements.txt
      touch "$packages/installed"
    fi
  ) 9>"$packages/lock"
  for site in "$packages"/lib/python*/site-packages; do
    export PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}"
  done
fi

exec "$@"
