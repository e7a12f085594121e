#!/usr/bin/env bash
# One prefill server that also shares prefixes, one decode server, and the proxy. Uses GPUs 0 and 1.
# Arguments go to `vllm serve`, and MODEL chooses the model.
. "$(dirname "$0")/common.sh"
export VLLM_HOST_IP=127.0.0.1

connector() {
  echo "{\"kv_connector\": \"KVFerryConnector\", \"kv_connector_module_path\": \"kvferry.vllm\",
    \"kv_role\": \"$1\", \"kv_connector_extra_config\": $2}"
}

start_store
CUDA_VISIBLE_DEVICES=0 vllm serve "$model" --host 127.0.0.1 --port 8100 "$@" \
  --kv-transfer-config "$(connector kv_producer '{"master": "127.0.0.1:50051"}')" &
prefill=$!
CUDA_VISIBLE_DEVICES=1 vllm serve "$model" --host 127.0.0.1 --port 8200 "$@" \
  --kv-transfer-config "$(connector kv_consumer '{}')" &
await 8200 $!
await 8100 $prefill
kvferry-proxy --prefill http://127.0.0.1:8100 --decode http://127.0.0.1:8200 --port 8000 &
await 8000 $!

ask 8000
curl --silent http://127.0.0.1:8100/metrics http://127.0.0.1:8200/metrics | grep '^vllm:kvferry.*bytes_total'
