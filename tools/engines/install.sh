#!/usr/bin/env bash
# Installs vLLM, SGLang and LMCache for an x86 CPU with AVX2, and a small model, for `make test-engines`.
# Needs micromamba and python3 with venv. A step that has finished once is not run again.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
root=${XDG_CACHE_HOME:-$HOME/.cache}/kvferry/engines
mkdir -p "$root"
cd "$root"
python=$root/vllm/bin/python

uv_pip() { uv/bin/uv pip "$1" --quiet --system-certs "${@:2}"; }

once() {
  [ ! -e ".$1" ] || return 0
  echo "$root: $1"
  "$1"
  touch ".$1"
}

base() {
  rm -rf uv vllm
  python3 -m venv uv
  uv/bin/pip install --quiet 'uv==0.14.*'
  micromamba create --quiet --yes --prefix "$root/vllm" -c conda-forge \
    python=3.11 'pytorch=2.13.0=cpu_mkl*' 'torchvision=*=cpu*' libnuma pip
  uv_pip install -p "$python" 'cmake<4' ninja setuptools-scm setuptools-rust wheel jinja2 packaging regex
}

# vLLM's wheels are for GPUs, so it is built from its source package.
download_vllm() {
  VLLM_VERSION_OVERRIDE=$1 VLLM_TARGET_DEVICE=empty \
    "$python" -m pip download --quiet --no-deps --no-binary vllm --no-build-isolation -d sources "vllm==$1"
}

vllm_source() {
  download_vllm 0.32.0
  tar xf sources/vllm-0.32.0.tar.gz --no-same-owner
}

vllm_kernels() {
  rm -rf gxx
  micromamba create --quiet --yes --prefix "$root/gxx" -c conda-forge 'gxx_linux-64=14' 'sysroot_linux-64=2.28'
  "$python" "$here/build_kernels.py" vllm-0.32.0 "$root/gxx/bin/x86_64-conda-linux-gnu-g++"
}

vllm_package() {
  local site=vllm/lib/python3.11/site-packages
  uv_pip install -p "$python" -r vllm-0.32.0/requirements/common.txt numba==0.65.0 torch==2.13.0
  # A dependency brings in the GPU build of Triton.
  uv_pip uninstall -p "$python" triton
  # Copied, because a file is replaced below and uv's cache must not change with it.
  VLLM_VERSION_OVERRIDE=0.32.0+cpu VLLM_TARGET_DEVICE=empty \
    uv_pip install -p "$python" --link-mode copy --no-deps --no-build-isolation ./sources/vllm-0.32.0.tar.gz
  # Without Triton, 0.32.0 crashes on its first request. 0.33.0 mends that, but needs a newer torch.
  download_vllm 0.33.0
  tar xf sources/vllm-0.33.0.tar.gz --no-same-owner --touch -C $site --strip-components=1 \
    vllm-0.33.0/vllm/utils/cpu_triton_utils.py
}

vllm_link() { cp vllm-0.32.0/_C_AVX2.abi3.so vllm/lib/python3.11/site-packages/vllm/; }

# Only those kernels are built, and on a newer processor vLLM would ask for others.
vllm_avx2_only() {
  local asks='torch\.cpu\._is_(avx512|amx)[a-z0-9_]*_supported\(\)'
  grep -rlZE --include='*.py' "$asks" vllm/lib/python3.11/site-packages/vllm | xargs -0 sed -Ei "s/$asks/False/g"
}

model() {
  "$python" - <<'PYTHON'
from huggingface_hub import hf_hub_download

# By name, since some mirrors of the hub cannot list a model's files.
for name in ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]:
    hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name, local_dir="SmolLM2-135M-Instruct")
PYTHON
}

# Only their storage and transfer classes run without a GPU. They share vLLM's torch and most of its packages.
others() {
  rm -rf others
  "$python" -m venv --system-site-packages --without-pip others
  uv_pip install -p others/bin/python --no-deps sglang==1.0.1 lmcache==0.5.6 triton
  others/bin/python -m pip install --quiet --no-compile --no-warn-conflicts \
    transformers==5.19.0 'meteorjson>=3.13,<4' apache-tvm-ffi==0.1.11 orjson xxhash \
    aiofile aiofiles nvtx redis sortedcontainers
}

for step in base vllm_source vllm_package model vllm_kernels vllm_link vllm_avx2_only others; do
  once $step
done
