PYTHON ?= python3
BIN := .venv/bin
NATIVE_SOURCES := $(wildcard CMakeLists.txt) $(shell find engine -name '*.cpp' -o -name '*.h')

.PHONY: install serve lint test test-slow test-clients stubs compare gpu-check gpu-http

install: .venv/.installed

# On Linux, pip's torch brings gigabytes of CUDA libraries. With TORCH_BACKEND=cpu, uv fetches
# PyTorch's CPU build first, and pip then keeps that.
define CREATE_VENV
test -x $(BIN)/pip || $(PYTHON) -m venv .venv
$(if $(TORCH_BACKEND),$(BIN)/pip install --constraint constraints.txt uv)
$(if $(TORCH_BACKEND),$(BIN)/uv pip install --python $(BIN)/python --constraint constraints.txt \
	--torch-backend $(TORCH_BACKEND) torch)
endef

# What serving needs. The test tools take minutes more, so `make serve` leaves them out.
.venv/.served: pyproject.toml constraints.txt $(NATIVE_SOURCES)
	$(CREATE_VENV)
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/.installed: pyproject.toml constraints.txt $(NATIVE_SOURCES)
	$(CREATE_VENV)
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

# Two files at a time. Idle OpenMP threads sleep, so that they leave the other test its core.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test: lint
	$(PYTEST)

test-slow: install
	$(PYTEST) -m 'slow and not gpu' --timeout 3600

stubs: install
	PATH="$(abspath $(BIN)):$$PATH" python -m grpc_tools.protoc -I. --python_out=. \
		--grpc_python_out=. --mypy_out=. --mypy_grpc_out=. headrace/app/rpc/proto/sessions.proto

# make compare PEERS="llama-server=http://127.0.0.1:8080 vLLM=http://127.0.0.1:8001"
compare: install
	$(BIN)/python -m benchmarks.compare $(PEERS) $(ARGS)

# Does not install, so that it runs on a bare GPU image with torch, triton and transformers.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
PRINT_DEPENDENCIES := import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")
gpu-check:
	$(GPU_PYTHON) -m tests.gpu.check

# The server needs its web stack too. What the image lacks goes into .venv-gpu, on top of it.
gpu-http:
	if $(GPU_PYTHON) -c 'import headrace.app.process.service' 2>/dev/null; then \
		$(GPU_PYTHON) -m benchmarks.gpu_http $(ARGS); \
	else \
		$(GPU_PYTHON) -m venv --system-site-packages .venv-gpu && \
		$(GPU_PYTHON) -c '$(PRINT_DEPENDENCIES)' | .venv-gpu/bin/pip install -qr /dev/stdin && \
		.venv-gpu/bin/python -m benchmarks.gpu_http $(ARGS); \
	fi

.venv-clients/.installed: tests/clients/requirements.txt
	test -x .venv-clients/bin/pip || $(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --requirement $<
	touch $@

tests/clients/node_modules/.installed: tests/clients/package.json
	npm install --prefix tests/clients --no-package-lock --no-audit --no-fund --ignore-scripts
	touch $@

test-clients: install .venv-clients/.installed tests/clients/node_modules/.installed
	.venv-clients/bin/pytest -m clients tests/clients
