PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check
PINNED := $(PIP) --quiet -c constraints.txt
KIT_PYTHON ?= 3.12
KIT_MACHINE ?= x86_64
PYTEST := $(BIN)/python -m pytest

.PHONY: run test lint test-slow test-gpu test-deploy bench bench-opencl bench-kernels bench-capacity bench-overhead bench-load-test bench-endurance bench-fleet bench-teaching bench-frames bench-bulk bench-gpu gpu-kit protos constraints

# Pass flags with ARGS, as in: make run ARGS="--device opencl"
run: $(VENV)/.run
	$(BIN)/tripod serve $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) -n 3 --dist loadgroup --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow $(ARGS)

test-gpu: $(VENV)/.dev $(VENV)/.run
	$(PYTEST) -m gpu tests/backends tests/gpu $(ARGS)

test-deploy: $(VENV)/.dev
	$(PINNED) -e '.[ray]'
	$(PYTEST) -m deploy $(ARGS)

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.servers $(ARGS)

bench-opencl: $(VENV)/.bench
	$(BIN)/python -m benchmarks.opencl $(ARGS)

bench-kernels: $(VENV)/.dev
	benchmarks/compilers.sh .tools/gpu
	$(BIN)/python -m benchmarks.kernels $(ARGS)

bench-capacity: $(VENV)/.dev
	$(BIN)/python -m benchmarks.capacity $(ARGS)

bench-overhead: $(VENV)/.bench
	$(BIN)/python -m benchmarks.overhead $(ARGS)

bench-load-test: $(VENV)/.bench
	$(BIN)/python -m benchmarks.load_test $(ARGS)

bench-endurance: $(VENV)/.dev
	$(BIN)/python -m benchmarks.endurance $(ARGS)

bench-fleet: $(VENV)/.dev
	$(BIN)/python -m benchmarks.fleet $(ARGS)

bench-teaching: $(VENV)/.dev
	$(BIN)/python -m benchmarks.teaching $(ARGS)

bench-frames: $(VENV)/.dev
	$(BIN)/python -m benchmarks.frames $(ARGS)

bench-bulk: $(VENV)/.dev
	$(PINNED) -e '.[ray]'
	$(BIN)/python -m benchmarks.bulk $(ARGS)

bench-gpu: $(VENV)/.dev $(VENV)/.run
	$(BIN)/python -m kit --work $(VENV)/kit --stage host --stage engine-speed --stage server-speed $(ARGS)

gpu-kit: $(VENV)/.base
	$(BIN)/python -m kit.build gpu-kit --python $(KIT_PYTHON) --machine $(KIT_MACHINE)

protos: $(VENV)/.dev
	cd app/tripod/protos && $(abspath $(BIN))/python -m grpc_tools.protoc -I. --include_imports -o descriptors.binpb inference.proto

# Pins what is installed. KServe's client holds psutil at a release that has no wheel for Arm.
constraints:
	$(BIN)/python -m pip freeze --exclude-editable | grep -E '^[A-Za-z0-9_.-]+==' \
		| sed -e 's/+.*//' -e '/^psutil/s/$$/; platform_machine == "x86_64"/' > constraints.txt

$(VENV)/.base: pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Tripod needs Python 3.11 or newer; run: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) --quiet 'pip>=25.1'
	@echo "Installing Tripod into $(VENV)"
	$(PINNED) -e .
	touch $@

# The advice is empty without an NVIDIA card, and names older wheels for a card or driver that needs them.
$(VENV)/.run: $(VENV)/.base
	$(BIN)/python -m tripod_backends.cuda.advice > $(VENV)/gpu-requirements.txt
	if [ -s $(VENV)/gpu-requirements.txt ]; then $(PIP) -r $(VENV)/gpu-requirements.txt; fi
	touch $@

$(VENV)/.dev: $(VENV)/.base constraints.txt
	@echo "Installing torch and the test tools, which takes a few minutes"
	$(PINNED) -e '.[torch,openvino,grpc,tflite,keras,video,parquet,otel]' --group dev
	touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(PINNED) --group bench
	touch $@
