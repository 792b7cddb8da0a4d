PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
DATA ?= data

.PHONY: demo test lint wheel benchmark-ordinary benchmark-density benchmark-conditional benchmark-chains benchmark-speed

demo: .venv/examples
	$(BIN)/python examples/sphere.py

# One thread for each of two workers is faster than two threads for one.
test: .venv/test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python docs/build_api.py --check

wheel: .venv/test
	bash .ci/check-install $(BIN)/python

benchmark-ordinary: .venv/test
	$(BIN)/python benchmarks/ordinary.py

benchmark-density: .venv/benchmark
	$(BIN)/python benchmarks/density.py --data $(DATA)

benchmark-conditional: .venv/benchmark
	$(BIN)/python benchmarks/conditional.py --data $(DATA)

benchmark-chains: .venv/benchmark
	$(BIN)/python benchmarks/chains.py --data $(DATA)

benchmark-speed: .venv/benchmark
	$(INSTALL) --no-deps torchcfm==1.0.7
	$(BIN)/python benchmarks/speed.py --data $(DATA)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/examples .venv/test .venv/benchmark: .venv/%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@
