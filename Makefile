PYTHON ?= python3
BIN := .venv/bin
# Installed by itself first, so that pip takes a CPU build wherever its index has one.
TORCH := torch==2.13.0

RIG := .rigs/sglang/built

.PHONY: demo lint test test-quick test-engines test-sglang-core incident benchmarks

demo: .venv/demo-installed
	@$(BIN)/kvforensics demo

lint: .venv/dev-installed
	$(BIN)/ruff format --check --quiet
	$(BIN)/ruff check --quiet
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -m "core and not sglang or not engine"

test-quick: .venv/dev-installed
	$(BIN)/pytest -m "not engine and not slow"

test-engines: .venv/dev-installed $(RIG)
	$(BIN)/pytest -m engine --numprocesses 2

test-sglang-core: .venv/dev-installed $(RIG)
	$(BIN)/pytest -m "core and sglang"

incident: .venv/demo-installed $(RIG)
	@$(BIN)/python -m tests.engines.sglang.incident

$(RIG): $(addprefix tests/engines/sglang/rig/,build.sh requirements.txt models.py)
	PYTHON=$(PYTHON) $< $(@D)
	@touch $@

benchmarks: .venv/dev-installed
	$(BIN)/python -m benchmarks.checker
	$(BIN)/python -m benchmarks.probe

.venv/demo-installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable ".[demo]"
	@touch $@

.venv/dev-installed: .venv/demo-installed
	$(BIN)/pip install --quiet --editable ".[demo,dev]"
	@touch $@
