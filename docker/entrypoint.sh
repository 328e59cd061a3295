#!/bin/sh
# Become the owner of the project folder, so that the output is theirs, and hand over to Python.
set -eu

# -P: a file in the project, such as random.py, must not replace a module.
set -- python -P -m tercet.cli.container "$@"

if [ "$(id -u)" = 0 ] && [ "$(stat -c %u .)" != 0 ]; then
  set -- setpriv --reuid "$(stat -c %u .)" --regid "$(stat -c %g .)" --clear-groups --no-new-privs "$@"
fi

exec "$@"
