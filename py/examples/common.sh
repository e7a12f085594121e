# Sourced by the examples. Everything listens on loopback, and is stopped on the way out.
set -euo pipefail
examples=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT

# The master, and a node whose memory outlives the servers.
start_store() {
  kvferry-master --host 127.0.0.1 --port 50051 &
  kvferry node --master 127.0.0.1:50051 --host 127.0.0.1 --lend 4GiB --connect-timeout 30s &
}

# await PORT PID
await() {
  until curl --silent --fail --output /dev/null "http://127.0.0.1:$1/health"; do
    kill -0 "$2" 2>/dev/null || { echo "the server for port $1 has ended; see its output above" >&2; exit 1; }
    sleep 1
  done
}

# ask PORT. The prompt is long enough to fill several blocks.
ask() {
  local prompt
  prompt=$(printf 'Crossing number %d: the ferry leaves on time. ' {1..40})
  curl --silent --show-error --fail-with-body "http://127.0.0.1:$1/v1/completions" \
    --header 'Content-Type: application/json' \
    --data "{\"model\": \"$model\", \"prompt\": \"$prompt\", \"max_tokens\": 8, \"temperature\": 0}"
  echo
}
