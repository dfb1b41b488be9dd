# Each target sets up the virtual environment that it needs. Only Python 3.11+ and make are required.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest
# pip leaves the bytecode to the first import, so Python has to keep it.
unexport PYTHONDONTWRITEBYTECODE
# A part of each layer, on small games.
QUICK := tests/core tests/test_check.py tests/suites/own tests/tuning/test_kernel.py tests/adapters/test_resuming.py \
	tests/runner/test_packing.py tests/adapters/test_vector.py tests/adapters/test_sb3.py \
	tests/adapters/test_single.py tests/wrappers/test_rewards.py tests/policies/test_jax_policies.py \
	tests/selfplay/test_evaluation.py tests/pools/test_spec.py \
	tests/pools/test_saving.py \
	tests/league/test_solvers.py tests/cli/test_basics.py

.PHONY: demo test test-quick lint test-all test-learning test-matrix test-install docs bench bench-learning

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(PYTEST) -q -n 2 --dist loadgroup

test-quick: $(VENV)/.dev
	$(PYTEST) -q -n 2 --dist loadgroup $(QUICK)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-all: $(VENV)/.dev
	$(PYTEST) -q -n 2 -m sweep
	$(BIN)/python -m tests.conformance.write_page

test-learning: $(VENV)/.dev
	$(PYTEST) -q -s -m learning

# ONLY="name ..." chooses among the environments of these two.
test-matrix: $(VENV)/.dev
	$(BIN)/python -m scripts.matrix $(ONLY)

test-install:
	$(PYTHON) -m scripts.install $(ONLY)

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.python_games

bench-learning: $(VENV)/.dev
	$(BIN)/python -m benchmarks.learning

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing zoo_bridge[$*] into $(VENV). The first time, this takes a few minutes."
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt -e ".[$*]"
	@touch $@
