#!/usr/bin/env bash
# Installs SGLang and LMCache in the venv `others` of the working directory, for install.sh.
# The argument is vLLM's interpreter, whose torch and other packages they share.
set -euo pipefail
python=${1:?usage: install-others.sh VLLM_PYTHON}

rm -rf others
"$python" -m venv --system-site-packages --without-pip others
uv/bin/uv pip install --quiet --system-certs -p others/bin/python --no-deps sglang==1.0.1 lmcache==0.5.7.post1
others/bin/python -m pip install --quiet --no-compile --no-warn-conflicts \
  transformers==5.19.0 'meteorjson>=3.13,<4' apache-tvm-ffi==0.1.11 gguf orjson scipy soundfile xxhash \
  aiofile aiofiles nvtx opentelemetry-exporter-prometheus redis sortedcontainers
