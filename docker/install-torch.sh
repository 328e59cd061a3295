#!/bin/sh
# Install the `cpu` or the `cuda` build of the torch that constraints.txt pins.
set -eu

version=$(sed -n 's/^torch==//p' constraints.txt)
pip_install() { pip install --no-cache-dir --constraint constraints.txt "$@"; }

case "$1" in
  cpu)
    # A mirror that pip is set up with may have this build. PyPI has not, but uv knows PyTorch's own index.
    if ! pip_install "torch==$version+cpu"; then
      pip_install uv
      uv pip install --no-cache --python "$(command -v python)" --torch-backend cpu --constraint constraints.txt torch
      pip uninstall --yes uv
    fi
    ;;
  cuda)
    # PyPI's build. With two equals signs, pip would prefer a mirror's +cpu.
    pip_install "torch===$version"
    ;;
  *)
    echo "error: the build argument TORCH should be cpu or cuda, not '$1'." >&2
    exit 2
    ;;
esac

built_for=$(python -c 'import torch; print("cuda" if torch.version.cuda else "cpu")')
if [ "$built_for" != "$1" ]; then
  echo "error: torch $version for $1 was asked for, but the one that was found is for $built_for." >&2
  exit 2
fi
