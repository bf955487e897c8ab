PYTHON ?= python3
BIN := .venv/bin
# Installed by itself first, so that pip takes a CPU build wherever its index has one.
TORCH := torch==2.13.0

SGLANG := .rigs/sglang/built
VLLM := .rigs/vllm/built
PROMETHEUS := .rigs/prometheus/built
# Those that the supported engines bring. `make test` has the newest.
TRITON_RIG := .rigs/triton
TRITONS := $(addprefix $(TRITON_RIG)/triton-,3.4.0 3.6.0 3.7.1)

# What `make gpu-check` needs to have brought along, and the Python and processor of the machine with the GPU.
GPU_WHEELS := .gpu-wheels
GPU_PYTHON := 3.12
GPU_ARCH := x86_64

.PHONY: demo lint test test-quick test-engines test-sglang-core test-vllm-core incident benchmarks
.PHONY: test-tritons gpu-wheels gpu-check gpu-rehearsal

demo: .venv/demo-installed
	@$(BIN)/kvforensics demo

lint: .venv/dev-installed
	$(BIN)/ruff format --check --quiet
	$(BIN)/ruff check --quiet
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint $(PROMETHEUS)
	tests/install-chromium.sh $(BIN)/playwright
	$(BIN)/pytest -m "core and not sglang and not vllm or not engine" --numprocesses 2 --dist loadfile

test-quick: .venv/dev-installed
	$(BIN)/pytest -m "not engine and not slow" --numprocesses 2 --dist loadfile

test-engines: .venv/dev-installed $(SGLANG) $(VLLM) $(PROMETHEUS)
	$(BIN)/pytest -m engine --numprocesses 2

test-sglang-core: .venv/dev-installed $(SGLANG) $(PROMETHEUS)
	$(BIN)/pytest -m "core and sglang"

test-vllm-core: .venv/dev-installed $(VLLM)
	$(BIN)/pytest -m "core and vllm" --numprocesses 2

test-tritons: .venv/dev-installed $(TRITONS)
	set -e; for triton in $(abspath $(TRITONS)); do echo $$triton; PYTHONPATH=$$triton $(BIN)/pytest -q tests/probe -k compile; done

$(TRITON_RIG)/triton-%: | .venv/dev-installed
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $@.partial triton==$*
	mv $@.partial $@

gpu-wheels:
	rm -f $(GPU_WHEELS)/*.whl
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version $(GPU_PYTHON) \
		$(foreach tag,manylinux_2_28 manylinux_2_17 manylinux2014,--platform $(tag)_$(GPU_ARCH)) \
		--dest $(GPU_WHEELS) --requirement tests/gpu_check/requirements.txt
	@du -sh $(GPU_WHEELS)

gpu-check:
	@$(PYTHON) tests/gpu_check/check.py $(GPU_WHEELS)

gpu-rehearsal:
	@$(PYTHON) tests/gpu_check/check.py $(GPU_WHEELS) --rehearse

incident: .venv/demo-installed $(SGLANG)
	@$(BIN)/python -m tests.engines.sglang.incident

$(SGLANG): $(addprefix tests/engines/sglang/rig/,build.sh requirements.txt models.py) tests/engines/real_model.py
	PYTHON=$(PYTHON) $< $(@D)
	@touch $@

$(VLLM): $(addprefix tests/engines/vllm/rig/,build.sh models.py attention_models.py) tests/engines/real_model.py
	PYTHON=$(PYTHON) $< $(@D)
	@touch $@

$(PROMETHEUS): tests/live/install-prometheus.sh
	$< $(@D)
	@touch $@

benchmarks: .venv/dev-installed $(SGLANG) $(VLLM)
	$(BIN)/python -m benchmarks.audit
	$(BIN)/python -m benchmarks.checker
	$(BIN)/python -m benchmarks.collector
	$(BIN)/python -m benchmarks.faults
	$(BIN)/python -m benchmarks.guard
	$(BIN)/python -m benchmarks.logs
	$(BIN)/python -m benchmarks.opening
	$(BIN)/python -m benchmarks.probe
	$(BIN)/python -m benchmarks.stores
	$(BIN)/python -m benchmarks.throughput
	$(BIN)/python -m benchmarks.timeline

.venv/demo-installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable ".[demo]"
	@touch $@

.venv/dev-installed: .venv/demo-installed
	$(BIN)/pip install --quiet --editable ".[demo,dev]"
	@touch $@
