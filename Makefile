PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NEWEST_PYTHON ?= 3.14
LOWEST_PYTHON ?= 3.10
NNUNET ?= 2.9.2
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: demo test test-fast test-nnunet lint gpu-check install-check

demo: $(VENV)/installed
	$(BIN)/transrender demo

# Earlier releases write the stored formats under test, and they need nnU-Net 2.8.1.
test: $(VENV)/installed $(VENV)/nnunet-2.8.1
	$(PYTEST)

test-fast: $(VENV)/installed
	$(PYTEST) -m "not slow"

test-nnunet: $(VENV)/installed $(VENV)/nnunet-2.8.1 $(VENV)/nnunet-$(NNUNET)
	PYTHONPATH="$(abspath $(VENV))/nnunet-$(NNUNET)" $(PYTEST) -m nnunet

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu-check: $(VENV)/installed
	$(BIN)/python -m benchmarks.speed.gpu_check $(ARGS)

install-check: $(VENV)/installed
	UV="$(abspath $(BIN))/uv" tests/install_check.sh highest $(NEWEST_PYTHON)
	UV="$(abspath $(BIN))/uv" tests/install_check.sh lowest-direct $(LOWEST_PYTHON)

$(VENV)/nnunet-%: | $(VENV)/installed
	$(BIN)/pip install --quiet --no-deps --target $@ nnunetv2==$*

$(VENV)/installed: pyproject.toml nnunetv2_transrender.pth
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable ".[dev]"
	touch $@
