PYTHON ?= python3
BIN := .venv/bin
NATIVE_SOURCES := $(wildcard CMakeLists.txt) $(shell find engine -name '*.cpp' -o -name '*.h')

.PHONY: install serve lint test test-slow test-clients stubs compare gpu-check

install: .venv/.installed

# What serving needs. The test tools take minutes more, so `make serve` leaves them out.
.venv/.served: pyproject.toml constraints.txt $(NATIVE_SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/.installed: pyproject.toml constraints.txt $(NATIVE_SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/.served

# make serve ARGS="HuggingFaceTB/SmolLM2-135M-Instruct --port 8080"
serve: .venv/.served
	$(BIN)/headrace serve $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest

test-slow: install
	$(BIN)/pytest -m slow --timeout 3600

stubs: install
	PATH="$(abspath $(BIN)):$$PATH" python -m grpc_tools.protoc -I. --python_out=. \
		--grpc_python_out=. --mypy_out=. --mypy_grpc_out=. headrace/app/rpc/proto/sessions.proto

# make compare PEERS="llama-server=http://127.0.0.1:8080 vLLM=http://127.0.0.1:8001"
compare: install
	$(BIN)/python -m benchmarks.compare $(PEERS) $(ARGS)

# Does not install, so that it runs on a bare GPU image with torch, triton and transformers.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
gpu-check:
	$(GPU_PYTHON) -m pytest -c tests/gpu/pytest.ini -q tests/gpu
	$(GPU_PYTHON) -m benchmarks.gpu

.venv-clients/.installed: tests/clients/requirements.txt
	test -x .venv-clients/bin/pip || $(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --requirement $<
	touch $@

test-clients: install .venv-clients/.installed
	.venv-clients/bin/pytest -m clients tests/clients
