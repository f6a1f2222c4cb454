PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q --timeout=300 -n 2 --dist loadfile
CUDA_SOURCES := $(shell find src tests stress -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h')
OLDEST_TRITON := .venv/triton-3.6.0

.PHONY: run test test-slow test-oldest-triton soak scale memcheck installs lint format

run: .venv/.runtime
	$(BIN)/warpstore graph bfs rmat:16 --undirected

test: .venv/.dev
	$(PYTEST) -m 'not slow'

test-slow: .venv/.dev
	$(PYTEST) -m slow

test-oldest-triton: .venv/.dev $(OLDEST_TRITON)/.installed
	PYTHONPATH=$(abspath $(OLDEST_TRITON)) $(PYTEST) tests/interop -k triton

# These take options, as in: make scale ARGS='log store'
soak scale memcheck installs: .venv/.dev
	$(BIN)/python -m stress.$@ $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CUDA_SOURCES)

format: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CUDA_SOURCES)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[dev]'
	touch $@ .venv/.runtime

$(OLDEST_TRITON)/.installed: | $(BIN)/pip
	$(BIN)/pip install -q --no-deps --upgrade --target $(@D) $(subst -,==,$(notdir $(@D)))
	touch $@
