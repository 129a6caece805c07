BIN := .venv/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
CPP := $(shell find csrc tests benchmarks -name '*.cpp' -o -name '*.h')
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find csrc -type f)
# Tests run two at a time, so idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n 2 --dist loadscope
DISTRIBUTED := tests/engine/parallel tests/engine/kv_transfer
CORE := $(addprefix --ignore=,$(DISTRIBUTED) $(addprefix tests/adapters/,cpu_arm cpu_riscv cuda emulated triton xpu) tests/page)
LANES := test-sanitizers test-package test-floors test-examples test-page test-clients test-triton test-arm test-riscv test-cuda test-xpu

.PHONY: install demo test test-slow test-distributed lint format check-xpu-spills $(LANES)

install: .venv/.installed

.venv/.installed: $(BUILD_INPUTS)
	@scripts/install
	@touch $@

.venv/.developing: $(BUILD_INPUTS)
	@scripts/install dev
	@touch $@ .venv/.installed

demo: install
	$(BIN)/hexinfer generate $(MODEL) "Why is the sky blue? Answer briefly." --chat --quantization w8a8

test: .venv/.developing
	$(PYTEST) $(CORE) -m "not slow"

test-slow: .venv/.developing
	$(PYTEST) $(CORE) -m slow

test-distributed: .venv/.developing
	scripts/install-nixl
	PYTHONPATH=$(CURDIR)/.cache/nixl $(PYTEST) -rs $(DISTRIBUTED)

$(LANES): .venv/.developing
	scripts/$@

check-xpu-spills:
	scripts/$@

lint: .venv/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: .venv/.developing
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)
