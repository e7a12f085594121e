#!/usr/bin/env bash
# Runs a command in a new network namespace that has only loopback.
# vLLM and Mooncake listen on every address, whatever they are told.
set -euo pipefail
as_root=()
[ "$(id -u)" = 0 ] || as_root=(--map-root-user)
exec unshare --net "${as_root[@]}" sh -c 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@"' sh "$@"
