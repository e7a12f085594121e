#!/usr/bin/env bash
# Two vLLM servers with LMCache in their own processes, one after the other. The second finds the first one's
# chunks in the store.
# Arguments go to `vllm serve`, and MODEL chooses the model.
. "$(dirname "$0")/common.sh"
# LMCache's keys are equal across processes only with a fixed seed.
export LMCACHE_CONFIG_FILE=$examples/lmcache.yaml PYTHONHASHSEED=0

start_store
for port in 8100 8200; do
  vllm serve "$model" --host 127.0.0.1 --port $port --enable-prompt-tokens-details "$@" \
    --kv-transfer-config '{"kv_connector": "KVFerryLMCacheConnector", "kv_connector_module_path": "kvferry.lmcache",
      "kv_role": "kv_both"}' &
  server=$!
  await $port $server
  ask $port
  sleep 2 # Chunks are saved in the background.
  kill $server
  wait $server || true
done
