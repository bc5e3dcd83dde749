# Every target sets up what it needs. torch_xla has wheels for Linux x86-64 alone.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
HAS_XLA := $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m))
EXTRAS := viz,dev
ifneq ($(HAS_XLA),)
EXTRAS := xla,$(EXTRAS)
endif
PYTEST := $(BIN)/pytest -q -n 2

export PJRT_DEVICE ?= CPU

.PHONY: demo test lint bench conformance fuzz test-torch-2.13

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

demo: $(VENV)/.installed
	$(BIN)/python examples/masked_lm.py

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# torch_xla reads its settings on import, so each needs a process of its own.
test: lint
	XLA_EXPERIMENTAL=nonzero:masked_select $(PYTEST)
ifneq ($(HAS_XLA),)
	env -u XLA_EXPERIMENTAL $(PYTEST) -m "core and xla"
	env -u XLA_EXPERIMENTAL XLA_DISABLE_FUNCTIONALIZATION=1 $(PYTEST) -m "core and xla"
endif
	$(PYTEST) --nbmake notebooks

bench: $(VENV)/.installed
	$(BIN)/python -m benchmarks

conformance: $(VENV)/.installed
	$(BIN)/python -m tests.conformance

fuzz: $(VENV)/.installed
	SYMSHAPE_FUZZ=long $(PYTEST) tests/fuzz

test-torch-2.13:
	test -x .venv-2.13/bin/python || $(PYTHON) -m venv .venv-2.13
	.venv-2.13/bin/pip install --quiet torch==2.13.0 --editable ".[viz,dev]"
	.venv-2.13/bin/pytest -q -n 2 -m "not xla"
