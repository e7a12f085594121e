# Needs Rust, Python 3.10 or later with venv, a C compiler, make and git. Everything else goes into .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
SOURCES := Cargo.toml Cargo.lock pyproject.toml $(shell find core transports master py bench tools -type f \
	\( -name '*.rs' -o -name '*.py' -o -name '*.pyi' -o -name '*.toml' -o -name '*.ptx' \) -not -path '*tests/*' \
	-not -path '*examples/*' -not -path 'bench/*.py' -not -path 'tools/engines/*' -not -path 'tools/simulator/*' -not -path 'tools/fuzz/*')
CARGO := PYO3_PYTHON=$(abspath $(BIN))/python cargo

.PHONY: demo test test-rdma test-gpu test-engines test-newest-vllm test-other-engines test-dist bench bench-master bench-rdma \
	bench-ttft bench-hits bench-slow-store bench-startup bench-paged bench-takeover bench-disk bench-recovery soak simulate simulate-bugs fuzz engines \
	lint wire ptx dist install clean

demo: install
	$(BIN)/kvferry demo

# The Rust tests run once on each driver. The Python tests see to both themselves, and mostly wait.
# Those of the disk run alone, since its writer steps back for any other work.
test: install
	$(CARGO) test --locked --workspace --exclude kvferry-py --exclude kvferry-simulator
	KVFERRY_DRIVER=epoll $(CARGO) test --locked --workspace --exclude kvferry-py --exclude kvferry-simulator --tests
	$(BIN)/pytest --numprocesses 2 --dist loadfile --ignore py/tests/disk
	$(BIN)/pytest py/tests/disk

# A thousand seeds. ARGS='--seeds 100000' runs more, and ARGS='--replay SEED' shows one.
simulate:
	cargo run --locked --profile simulation -p kvferry-simulator -- $(ARGS)

simulate-bugs:
	$(PYTHON) tools/simulator/plant.py

# A minute for each target, or ARGS=SECONDS. Needs cargo-fuzz and a C++ compiler.
fuzz:
	$(PYTHON) tools/fuzz/run.py $(ARGS)

# Real verbs without a NIC. Needs Debian on x86-64, and root the first time.
# The tests end with 75 if, after their first failure, a cable carries not even a ping. They then get a new lab, once.
LAB := tools/rdma-lab/lab
LAB_TESTS = KVFERRY_TEST_LAB=1 $(BIN)/pytest py/tests/rdma --timeout 400 $(ARGS)
test-rdma: install
	$(LAB) setup
	$(LAB_TESTS) || { test $$? = 75 && $(LAB_TESTS); }

in_lab = LIMIT=900 $(LAB) pair 'KVFERRY_LOG=error $(BIN)/python $(1) initiator' 'KVFERRY_LOG=error $(BIN)/python $(1) target'
bench-rdma: install
	cargo bench --locked -p kvferry-rdma --bench descriptors
	$(LAB) setup
	$(call in_lab,bench/rdma_lab/bandwidth.py)
	$(call in_lab,bench/rdma_lab/stall.py)

# Needs an NVIDIA GPU, and fails without one. `make test` runs the same files on a stand-in driver.
test-gpu: install
	KVFERRY_TEST_GPU=real $(BIN)/pytest py/tests/test_gpu*.py

# Makes the copy kernel's PTX again, with NVIDIA's compilers from PyPI. That of CUDA 12.0 gives an ISA that every driver
# since then takes. ARGS=--check only compares.
PTX_TOOLS := .cache/ptx-tools
ptx:
	test -x $(PTX_TOOLS)/bin/pip || $(PYTHON) -m venv $(PTX_TOOLS)
	$(PTX_TOOLS)/bin/pip install --quiet nvidia-cuda-nvrtc-cu12==12.0.140 nvidia-cuda-nvcc-cu12==12.9.86
	$(PTX_TOOLS)/bin/python tools/make_ptx.py $(ARGS)

# Real vLLM, SGLang and LMCache on the CPU. Needs micromamba, `ip`, AVX2 and 12 GB of memory.
# The newest release of vLLM gets every test. Those in OLDER_VLLM get the ones that are marked `every_release`.
NEWEST_VLLM := 0.36.0
export KVFERRY_TEST_VLLM = $(NEWEST_VLLM)
OLDER_VLLM ?= 0.32.0
ISOLATED := tools/engines/isolated.sh
# The longest part comes first, so that two jobs end at about the same time.
test-engines: test-newest-vllm $(OLDER_VLLM:%=test-older-vllm-%) test-other-engines

# pytest ends with 5 if ARGS leaves it no test.
test-newest-vllm: install engines
	$(ISOLATED) $(BIN)/pytest py/engine_tests/test_vllm*.py $(ARGS) || test $$? = 5

test-other-engines: install engines
	$(ISOLATED) $(BIN)/pytest py/engine_tests --ignore-glob '*/test_vllm*' $(ARGS) || test $$? = 5

test-older-vllm-%: install engines
	KVFERRY_TEST_VLLM=$* $(ISOLATED) $(BIN)/pytest py/engine_tests -m every_release $(ARGS) || test $$? = 5

engines:
	tools/engines/install.sh $(NEWEST_VLLM) $(OLDER_VLLM)

# These two need etcd on the PATH, and `ip`. The soak takes 10 minutes, or ARGS='--seconds N'.
RELIABILITY := PYTHONPATH=bench $(ISOLATED) $(BIN)/python -m reliability
bench-recovery: install
	$(RELIABILITY) recovery $(ARGS)

soak: install
	$(RELIABILITY) soak $(ARGS)

# Needs 10 GB of memory.
bench-paged: install
	$(BIN)/python bench/paged.py $(ARGS)

# Needs 9 GiB free in /dev/shm.
bench-takeover: install
	$(BIN)/python bench/takeover.py $(ARGS)

# Needs fio, and 12 GiB free in target/ or in ARGS=DIRECTORY.
bench-disk: install
	$(BIN)/python bench/disk_tier.py $(or $(ARGS),target)

# Needs 2 cores, 4 GB of memory and a hard `ulimit -n` of 11,000.
bench-master:
	cargo bench --locked -p kvferry-bench --bench master -- $(ARGS)

# The real Mooncake has the same package name as ours, so it gets a folder of its own for each Python.
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kvferry
MOONCAKE := mooncake-transfer-engine-non-cuda==0.3.13.post1
mooncake_for = folder=$(CACHE)/mooncake-0.3.13.post1-$$($(1) -c 'import sys; print(sys.implementation.cache_tag)'); \
	test -d $$folder || $(1) -m pip install --quiet --no-deps --target $$folder $(MOONCAKE) || exit
TTFT := PYTHONPATH=bench:tools/engines $(ISOLATED) $(BIN)/python -m ttft

bench-ttft: install
	@$(call mooncake_for,$(BIN)/python); $(TTFT) replay --mooncake $$folder $(ARGS)

bench-hits: install engines
	@$(call mooncake_for,$(CACHE)/engines/vllm-$(NEWEST_VLLM)/env/bin/python); $(TTFT) hits --mooncake $$folder $(ARGS)

# Needs root, `ip` and `tc`.
bench-slow-store: install engines
	PYTHONPATH=tools/engines $(BIN)/python bench/slow_store.py $(ARGS)

bench-startup: install engines
	PYTHONPATH=tools/engines $(ISOLATED) $(BIN)/python bench/startup.py $(ARGS)

NIXL := nixl-cu12==1.5.1
nixl_for = folder=$(CACHE)/nixl-1.5.1-$$($(1) -c 'import sys; print(sys.implementation.cache_tag)'); \
	test -d $$folder || $(1) -m pip install --quiet --no-deps --target $$folder $(NIXL) || exit

# Beside Mooncake and NIXL, in about 15 minutes. Needs root and `ip`. ARGS=--help lists the parts.
bench: install
	@$(call mooncake_for,$(BIN)/python); mooncake=$$folder; $(call nixl_for,$(BIN)/python); \
		PYTHONPATH=bench $(BIN)/python -m versus --mooncake $$mooncake --nixl $$folder $(ARGS)

lint: install
	cargo fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	cargo fmt --manifest-path tools/fuzz/Cargo.toml --check
	cargo clippy --locked --manifest-path tools/fuzz/Cargo.toml --target-dir target -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict
	echo kvferry._native.__all__ | $(BIN)/python -m mypy.stubtest --allowlist /dev/stdin kvferry._native

# Needs flatc of the same version as the flatbuffers crate, such as conda-forge's.
FLATC ?= flatc
wire:
	$(FLATC) --rust -o core/wire/src core/wire/wire.fbs

# Wheels and source packages, in dist/. Zig is the linker, since it can link against an older glibc than this host's.
dist:
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'maturin[zig]>=1.9.4,<2' build
	rm -rf dist
	PATH=$(abspath $(BIN)):$$PATH maturin build --release --strip --zig --compatibility manylinux_2_28 --out dist
	$(BIN)/maturin sdist --out dist
	$(BIN)/python -m build --outdir dist py/compat

# Installs those, and the last commit, in every way that the manual gives.
test-dist: install dist
	$(BIN)/pytest py/package_tests $(ARGS)

install: $(VENV)/.installed

$(VENV)/.installed: $(SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '.[dev]' ./py/compat
	touch $@

clean:
	rm -rf $(VENV) target dist .cache
