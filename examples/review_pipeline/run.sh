#!/usr/bin/env bash
# Three nodes on this machine stand in for three machines. Usage: run.sh FILE FILE...
set -euo pipefail
[ $# -ge 2 ] || { echo "Give at least two files to review." >&2; exit 2; }
here=$(cd "$(dirname "$0")" && pwd)
homes=$(mktemp -d)

on() { CONDUIT_HOME="$homes/$1" CONDUIT_NODE="$1" "${@:2}"; }

# Usage: wait_for_text TEXT COMMAND...
wait_for_text() {
    for _ in $(seq 300); do
        case $("${@:2}") in *"$1"*) return ;; esac
        sleep 0.1
    done
    echo "Timed out waiting for: $1" >&2
    return 1
}

clean_up() {
    for node in north south; do on $node conduit serve reviewer --stop >/dev/null || true; done
    for node in desk north south; do on $node conduit down >/dev/null; done
    rm -rf "$homes"
}
trap clean_up EXIT

# South's reviewer is slow, so that it is in the middle of a review when it is lost.
for worker in north:0.2 south:600; do
    node=${worker%:*}
    on desk conduit invite --listen 127.0.0.1:0 2>/dev/null | on "$node" conduit join - >/dev/null
    REVIEW_SECONDS=${worker#*:} on "$node" conduit serve reviewer --capability review --stream \
        --retry-safe --env REVIEW_SECONDS --detach -- python3 "$here/reviewer.py" >/dev/null
    wait_for_text "reviewer@$node" on desk conduit agents
done

(
    wait_for_text "running:" on south conduit handlers
    on south conduit down >/dev/null
    echo "South went offline during a review."
) &

on desk python3 "$here/planner.py" "$@"
wait
