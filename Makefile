# Every target sets up what it needs in .venv. ARGS goes to the program that the target runs.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: test lint demo bench bench-quality

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses auto --dist loadscope $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# Trained on one script and timed on another.
demo: .venv/installed
	mkdir -p build/demo
	$(BIN)/autofdo-py optimize -b build/demo/tally -o build/demo/tally.afdo \
	    --build '$${CC:-gcc} $$CFLAGS fixtures/demo/*.c -o build/demo/tally' \
	    --run 'build/demo/tally fixtures/demo/training.tally' \
	    --benchmark 'build/demo/tally fixtures/demo/timing.tally' $(ARGS)

bench: .venv/installed
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-quality: .venv/installed
	$(BIN)/python -m benchmarks.quality $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch .venv/installed $@
