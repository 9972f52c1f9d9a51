# Each target makes its own environment in .venv. To use one that you have, with no network,
# pass its interpreter: `make test PYTHON=python3`.
VENV := .venv
PYTHON ?= $(VENV)/bin/python
OUT ?= results

ifeq ($(PYTHON),$(VENV)/bin/python)
ENVIRONMENT := $(VENV)/installed
endif

# cmake, ninja and the linters are installed beside the interpreter.
export PATH := $(abspath $(dir $(shell command -v $(PYTHON) || echo $(PYTHON)))):$(PATH)
NATIVE := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

.PHONY: build demo test lint format sanitize gpu

build: $(ENVIRONMENT)
	@$(PYTHON) -c "import rfkern" 2>/dev/null || $(PYTHON) setup.py --quiet build_ext --inplace

demo: build
	$(PYTHON) -m rfkern sample

test: build
	$(PYTHON) -m pytest -q $(PYTEST_ARGS)

lint: $(ENVIRONMENT)
	ruff check
	ruff format --check
	mypy
	lint-imports
	clang-format --dry-run --Werror $(NATIVE)

format: $(ENVIRONMENT)
	ruff check --fix-only --quiet
	ruff format --quiet
	clang-format -i $(NATIVE)

sanitize: $(ENVIRONMENT)
	tests/sanitize.sh

# Everything that needs a GPU, with no network: `make gpu PYTHON=python3`.
gpu: $(ENVIRONMENT)
	PYTHON=$(PYTHON) bench/gpu.sh $(OUT)

# The two peers would otherwise bring a GPU build of torch with them.
$(VENV)/installed: requirements-dev.txt
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet -r requirements-dev.txt
	$(PYTHON) -m pip install --quiet --no-deps rectified-flow==1.0.1 flow-matching==1.0.10
	touch $@
