#!/bin/sh
# Run another project's server, such as PostgreSQL or vLLM, until Tercet's run has ended.
# Its output would bury the run's progress, so that goes to a file, whose end is shown if the server fails.

log=${TMPDIR:-/tmp}/server.log
has_ended() { [ -e "${TERCET_NOTICES:-/notices/train}-$(stat -c %Y "${TERCET_TOKEN_FILE:-/secrets/token}")/ended" ]; }

"$@" >"$log" 2>&1 &
server=$!

stop() {
  kill "$server"
  wait "$server"
  exit 0
}
trap stop INT TERM

while kill -0 "$server" 2>/dev/null; do
  if has_ended; then
    sleep 5 # the run's summary is read from the database
    stop
  fi
  sleep 1
done

wait "$server"
code=$?
tail -n 30 "$log"
exit $code
