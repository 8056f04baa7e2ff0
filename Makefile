PYTHON ?= python3
EVALKIT_CORPUS ?= ../shared/corpus
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q
export PATH := $(BIN):$(PATH)
# Without cached bytecode, every process that a test starts compiles evalkit again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo harden-demo gate-demo coding-demo pipeline test coverage test-corpus test-browser test-install \
	stress bench lint format typecheck api-docs lock-deps

demo: $(VENV)/.runtime
	$(BIN)/python examples/support/demo.py

harden-demo: $(VENV)/.runtime
	cd examples/triage && $(BIN)/python demo.py

gate-demo: $(VENV)/.runtime
	cd examples/gate && $(BIN)/python demo.py

coding-demo: $(VENV)/.runtime
	cd examples/coding && $(BIN)/python demo.py

pipeline: $(VENV)/.runtime
	cd examples/pipeline && $(BIN)/python -m service

test: $(VENV)/.dev
	$(PYTEST) -n auto --maxprocesses 4 --dist worksteal $(ARGS)

coverage: $(VENV)/.dev
	$(MAKE) test ARGS="--cov"

test-corpus: $(VENV)/.dev
	EVALKIT_CORPUS="$(abspath $(EVALKIT_CORPUS))" $(PYTEST) -m corpus

test-browser: $(VENV)/.dev
	$(PYTEST) -m browser

test-install: $(VENV)/.dev
	$(PYTEST) -m install

stress: $(VENV)/.dev
	$(BIN)/python benchmarks/stress.py $(ARGS)

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/rivals.py
	$(BIN)/python benchmarks/features.py
	$(BIN)/python benchmarks/pytest_plugin.py
	$(BIN)/python benchmarks/check_graders.py
	$(BIN)/python benchmarks/hardening.py
	$(BIN)/python benchmarks/gate_overhead.py
	$(BIN)/python benchmarks/viewer_open.py
	$(BIN)/python benchmarks/dataset_formats.py
	$(BIN)/python benchmarks/coding_agents.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

typecheck: $(VENV)/.dev
	$(BIN)/mypy

api-docs: $(VENV)/.dev
	$(BIN)/python scripts/generate_api_reference.py > docs/api.md
	$(BIN)/python scripts/generate_report_schema.py > docs/report.schema.json

# Needs uv. The lock covers every extra and platform.
lock-deps:
	uv pip compile -q --universal --python-version 3.15 --all-extras --group dev \
		--no-header --no-annotate pyproject.toml -o requirements-dev.txt

$(VENV)/.runtime: pyproject.toml requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -c requirements-dev.txt -e .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/python -m pip install -q -r requirements-dev.txt
	touch $@
