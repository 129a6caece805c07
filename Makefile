BIN := .venv/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
CPP := $(shell find csrc tests benchmarks -name '*.cpp' -o -name '*.h')
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find csrc -type f)
# These folders have lanes of their own, which bring their toolchains.
PYTEST := $(BIN)/python -m pytest --ignore tests/cuda --ignore tests/riscv --ignore tests/triton_ops --ignore tests/xpu
LANES := test-sanitizers test-package test-examples test-clients test-triton test-riscv test-cuda test-xpu

.PHONY: install demo test test-slow lint format check-xpu-spills $(LANES)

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
	$(PYTEST) -m "not slow"

test-slow: .venv/.developing
	$(PYTEST) -m slow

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
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)
