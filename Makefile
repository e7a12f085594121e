# Needs Rust, Python 3.10 or later with venv, a C compiler and make. Everything else goes into .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
SOURCES := Cargo.toml Cargo.lock pyproject.toml $(shell find core transports master py bench tools -type f \
	\( -name '*.rs' -o -name '*.py' -o -name '*.pyi' -o -name '*.toml' \) -not -path '*/tests/*')
CARGO := PYO3_PYTHON=$(abspath $(BIN))/python cargo

.PHONY: demo test test-gpu lint wire install clean

demo: install
	$(BIN)/kvferry demo

# The Rust tests run once on each driver. The Python tests see to both themselves.
test: install
	$(CARGO) test --locked --workspace --exclude kvferry-py
	KVFERRY_DRIVER=epoll $(CARGO) test --locked --workspace --exclude kvferry-py --tests
	$(BIN)/pytest

# Needs an NVIDIA GPU, and fails without one. `make test` runs the same file on a stand-in driver.
test-gpu: install
	KVFERRY_TEST_GPU=real $(BIN)/pytest py/tests/test_gpu.py

lint: install
	cargo fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict
	$(BIN)/python -m mypy.stubtest kvferry._native

# Needs flatc of the same version as the flatbuffers crate, such as conda-forge's.
FLATC ?= flatc
wire:
	$(FLATC) --rust -o core/wire/src core/wire/wire.fbs

install: $(VENV)/.installed

$(VENV)/.installed: $(SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '.[dev]' ./py/compat
	touch $@

clean:
	rm -rf $(VENV) target .cache
