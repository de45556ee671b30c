# Every target first sets up .venv, given Python 3.11 or later, make and a C compiler.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
TOOLS := $(CURDIR)/.venv/cluster-tools
UV_VERSION := 0.13.15
TWO_WORKERS := --numprocesses 2 --dist loadgroup --no-loadscope-reorder

# With OWN_TORCH=1, the GPU's targets install nothing, and run on the packages that $(PYTHON) has.
ifdef OWN_TORCH
GPU_PYTHON := PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)
GPU_TESTS := tests/gpu/test_pipeline.py
else
GPU_READY := $(READY)
GPU_PYTHON := $(BIN)/python
GPU_TESTS := tests/gpu
endif

.PHONY: demo install test test-gpu test-long test-cluster lint bench bench-checkpoints \
	bench-attention bench-position bench-gpu bench-histories bench-ranking bench-scale bench-serving lock

demo: $(READY)
	$(BIN)/clickmill demo $(ARGS)

install: $(READY)

test: $(READY)
	$(BIN)/pytest $(TWO_WORKERS) $(ARGS)

test-gpu: $(GPU_READY)
	$(GPU_PYTHON) -m pytest -m gpu $(GPU_TESTS) $(ARGS)

test-long: $(READY)
	$(BIN)/pytest $(TWO_WORKERS) -m long $(ARGS)

test-cluster: $(READY)
	infra/install-test-tools "$(TOOLS)"
	PATH="$(TOOLS)/bin:$$PATH:/usr/sbin" $(BIN)/pytest -m cluster $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Only the benchmarks need Vowpal Wabbit and CatBoost, so they are not in the lock file.
bench: $(READY)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint requirements.lock vowpalwabbit
	$(BIN)/python -m benchmarks $(ARGS)

bench-attention: $(READY)
	$(BIN)/python -m benchmarks.attention $(ARGS)

bench-position: $(READY)
	$(BIN)/python -m benchmarks.position $(ARGS)

bench-checkpoints: $(READY)
	$(BIN)/python -m benchmarks.checkpoints $(ARGS)

bench-gpu: $(GPU_READY)
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

bench-histories: $(READY)
	$(BIN)/python -m benchmarks.histories $(ARGS)

bench-ranking: $(READY)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint requirements.lock catboost
	$(BIN)/python -m benchmarks.ranking $(ARGS)

bench-scale: $(READY)
	$(BIN)/python -m benchmarks.scale $(ARGS)

bench-serving: $(READY)
	$(BIN)/python -m benchmarks.serving $(ARGS)
	$(BIN)/python -m benchmarks.serving_bodies
	$(BIN)/python -m benchmarks.serving_lookups

# Pins that still fit are kept; ARGS=--upgrade renews them. TorchRec asks for fbgemm-gpu even on
# Arm, where there is none, so our own line, which has a marker, overrides its requirement.
lock: | $(BIN)/uv
	grep -o 'fbgemm-gpu==[^"]*' pyproject.toml > .venv/overrides.txt
	$(BIN)/uv pip compile pyproject.toml --extra dev --overrides .venv/overrides.txt --universal \
		--python-version 3.11 --no-header --no-annotate --quiet -o requirements.lock $(ARGS)

# Without bytecode, importing TorchRec takes about three times as long.
$(READY): requirements.lock pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --no-deps \
		-r requirements.lock -e .
	$(BIN)/python -m compileall -q clickmill clickmill_cli components flows tasks
	@touch $@

# Debian ships Python without ensurepip, but often with a pip that can fill another environment.
$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "clickmill needs Python 3.11 or later, and '$(PYTHON)' is not one."; \
		echo "Name another: make PYTHON=python3.12"; exit 1; } >&2
	@echo "Setting up .venv. The first time, this downloads several GB."
	@if $(PYTHON) -c 'import ensurepip' 2>/dev/null; then \
		{ test -x $(BIN)/pip || $(PYTHON) -m venv .venv; } && \
		$(BIN)/python -m pip install --quiet --disable-pip-version-check uv==$(UV_VERSION); \
	elif $(PYTHON) -m pip --help 2>/dev/null | grep -q -e "--python "; then \
		$(PYTHON) -m venv --without-pip .venv && \
		$(PYTHON) -m pip --python $(BIN)/python install --quiet pip uv==$(UV_VERSION); \
	else \
		echo "'$(PYTHON)' has neither ensurepip nor pip 22.3 or later. On Debian or Ubuntu:" >&2; \
		echo "  sudo apt-get install python3-venv" >&2; exit 1; \
	fi
