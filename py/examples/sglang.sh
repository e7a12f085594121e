#!/usr/bin/env bash
# Two SGLang servers, one after the other. The second finds the first one's pages in the store.
# Arguments go to SGLang, and MODEL chooses the model.
. "$(dirname "$0")/common.sh"

start_store
for port in 30000 30001; do
  python3 -m sglang.launch_server --model-path "$model" --host 127.0.0.1 --port $port --page-size 64 \
    --enable-cache-report --enable-hierarchical-cache --hicache-write-policy write_through \
    --hicache-storage-prefetch-policy wait_complete --hicache-storage-backend dynamic \
    --hicache-storage-backend-extra-config "$(cat "$examples/sglang.json")" "$@" &
  server=$!
  await $port $server
  ask $port
  sleep 2 # Pages are saved in the background.
  kill $server
  wait $server || true
done
