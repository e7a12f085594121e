#!/usr/bin/env bash
# Two vLLM servers, each with an LMCache server of its own, one pair after the other. The second pair finds the
# first one's chunks in the store. Arguments go to `vllm serve`, and MODEL chooses the model.
. "$(dirname "$0")/common.sh"

start_store
for port in 8100 8200; do
  lmcache server --host 127.0.0.1 --port $((port + 1)) --http-host 127.0.0.1 --http-port $((port + 2)) \
    --l1-size-gb 1 --eviction-policy LRU --supported-transfer-mode auto \
    --l2-adapter "$(cat "$examples/lmcache-l2.json")" &
  cache=$!
  vllm serve "$model" --host 127.0.0.1 --port $port --enable-prompt-tokens-details "$@" \
    --kv-transfer-config '{"kv_connector": "KVFerryLMCacheMPConnector", "kv_connector_module_path": "kvferry.lmcache",
      "kv_role": "kv_both", "kv_connector_extra_config": {"lmcache.mp.port": '$((port + 1))'}}' &
  server=$!
  await $port $server
  ask $port
  sleep 2 # Chunks are saved in the background.
  kill $server
  wait $server || true
  kill $cache
  wait $cache || true
done
