# Every target sets up what it needs. torch_xla has wheels for Linux x86-64 alone.
PYTHON ?= python3
VENV ?= .venv
LATEST ?= .venv-latest
BIN := $(VENV)/bin
HAS_XLA := $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m))
EXTRAS := viz,dev
ifneq ($(HAS_XLA),)
EXTRAS := xla,$(EXTRAS)
endif
PYTEST := $(BIN)/pytest -q -n 2 --dist worksteal

export PJRT_DEVICE ?= CPU

.PHONY: demo test test-long lint bench conformance zoo fuzz test-latest test-latest-core

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

demo: $(VENV)/.installed
	$(BIN)/python examples/train.py
	$(BIN)/python examples/train.py --pad
	$(BIN)/symshape run --auto examples/train.py
	$(BIN)/python examples/masked_lm.py

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# torch_xla reads its settings on import, so each needs a process of its own.
test: lint
	env -u XLA_EXPERIMENTAL $(PYTEST) -m "not long"
ifneq ($(HAS_XLA),)
	XLA_EXPERIMENTAL=nonzero:masked_select $(PYTEST) -m "core and xla"
	env -u XLA_EXPERIMENTAL XLA_DISABLE_FUNCTIONALIZATION=1 $(PYTEST) -m "core and xla"
endif
	$(PYTEST) --nbmake notebooks

test-long: $(VENV)/.installed
	$(PYTEST) -m long

bench: $(VENV)/.installed
	$(BIN)/python -m benchmarks

conformance: $(VENV)/.installed
	$(BIN)/python -m tests.conformance

zoo: $(VENV)/.installed
	$(BIN)/python -m tests.zoo

# XLA's CPU client would keep so many graphs that a process runs out of memory mappings.
fuzz: $(VENV)/.installed
	SYMSHAPE_FUZZ=long XLA_COMPILATION_CACHE_SIZE=256 $(PYTEST) tests/fuzz

# Whichever torch pip picks, with no torch_xla, and the plugin under the oldest pytest.
$(LATEST)/.installed: pyproject.toml
	test -x $(LATEST)/bin/python || $(PYTHON) -m venv $(LATEST)
	$(LATEST)/bin/pip install --quiet --upgrade torch --editable ".[viz,dev]"
	$(LATEST)/bin/pip install --quiet --upgrade --target $(LATEST)/old "pytest==7.0.*" pluggy==1.0.0
	touch $@

test-latest: $(LATEST)/.installed
	$(LATEST)/bin/pytest -q -n 2 -m "not xla"

test-latest-core: $(LATEST)/.installed
	$(LATEST)/bin/pytest -q -n 2 -m "core and not xla"
	PYTHONPATH=$(abspath $(LATEST))/old PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		PYTEST_PLUGINS=symshape.pytest_plugin \
		$(LATEST)/bin/python -m pytest -q -m "not xla" tests/test_pytest_plugin.py
