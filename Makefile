# Every target sets up the environment that it needs. For another Python:
#   make test PYTHON=python3.12 VENV=.venv312
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses=2 --dist=loadfile

COMMA := ,
OUT ?= runs/bench.json
# The build of JAX for this machine: cpu, cuda12, cuda13 or tpu.
ifndef ACCELERATOR
ACCELERATOR := $(shell $(PYTHON) -I clvit/commands/accelerators.py)
endif
JAX := $(VENV)/.installed-jax-$(ACCELERATOR)
# JAX does not start with both CUDA plugins installed.
OTHER_CUDA := $(if $(filter cuda%,$(ACCELERATOR)),$(filter-out $(ACCELERATOR),cuda12 cuda13))

.PHONY: bench demo install test test-all test-slow lint format lock

install: $(JAX)

demo: $(JAX)
	$(BIN)/python main.py --config=configs/demo.py

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.installed-references $(VENV)/.installed-target
	CLVIT_TEST_TARGET=$(abspath $(VENV)/target) $(PYTEST) -m slow

test-all: test test-slow

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks.steps --out=$(OUT)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# Pins pyproject.toml's dependencies for every supported Python and platform. It needs uv.
LOCK := uv pip compile --quiet --universal --python-version=3.11 --no-annotate --custom-compile-command="make lock"
lock:
	$(LOCK) pyproject.toml --output-file=requirements.txt
	$(LOCK) --group=dev --constraint=requirements.txt --output-file=requirements-dev.txt

$(VENV)/.installed: requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit("clvit needs Python 3.11 or later: make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --requirement=requirements.txt
	@touch $@

$(JAX): $(VENV)/.installed
	$(if $(OTHER_CUDA),$(BIN)/python -m pip uninstall --quiet --yes jax-$(OTHER_CUDA)-plugin jax-$(OTHER_CUDA)-pjrt)
	@rm -f $(VENV)/.installed-jax-*
	$(if $(filter-out cpu,$(ACCELERATOR)),$(BIN)/python -m pip install --requirement=requirements.txt 'jax[$(ACCELERATOR)]')
	@touch $@

$(VENV)/.installed-bench: benchmarks/requirements.txt $(JAX)
	$(BIN)/python -m pip install --quiet --requirement=benchmarks/requirements.txt
	@touch $@

$(VENV)/.installed-references: tests/requirements.txt tests/package.json $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet --requirement=tests/requirements.txt
	if command -v npm >/dev/null; then npm install --prefix=tests --no-package-lock --no-audit --no-fund --ignore-scripts; fi
	@touch $@

# The GPU compiler has a folder of its own, so that only the test that needs it finds its plugin.
$(VENV)/.installed-target: $(VENV)/.installed
	version=$$($(BIN)/python -c 'import jaxlib.version as v; print(v.__version__)') && \
	$(if $(filter Linux,$(shell uname)),$(BIN)/python -m pip install --quiet --upgrade --target=$(VENV)/target \
	  jax-cuda13-plugin==$$version 'nvidia-cuda-nvcc>=13$(COMMA)<14',true)
	@touch $@

$(VENV)/.installed-dev: requirements-dev.txt $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --requirement=requirements-dev.txt
	@touch $@
