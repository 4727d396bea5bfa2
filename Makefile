# Every target sets up what it needs in .venv. ARGS goes to the program that the target runs.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: test test-fast lint generated demo bench bench-quality bench-safety
.DELETE_ON_ERROR:

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses auto --dist loadscope $(ARGS)

# The tests that start no process, and so need no compiler or other tool.
test-fast: .venv/installed-dev
	$(BIN)/pytest --fast -rfE $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

generated: .venv/installed-dev
	$(BIN)/python packaging/generate.py

# Profiled on one kind of log and timed on another.
demo: .venv/installed build/demo/requests.json build/demo/orders.json
	$(BIN)/autofdo-py optimize -b build/demo/tally -o build/demo/tally.afdo \
	    --build '$${CC:-gcc} $$CFLAGS fixtures/demo/*.c -o build/demo/tally' \
	    --run 'build/demo/tally build/demo/requests.json path seconds' \
	    --benchmark 'build/demo/tally build/demo/orders.json customer.city total' $(ARGS)

bench: .venv/installed
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-quality: .venv/installed
	$(BIN)/python -m benchmarks.quality $(ARGS)

bench-safety: .venv/installed-dev
	$(BIN)/python -m benchmarks.safety $(ARGS)

build/demo/%.json: fixtures/demo/logs.py
	mkdir -p $(@D)
	$(PYTHON) $< $* 150000 >$@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch .venv/installed $@
