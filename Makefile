PYTHON ?= python3
VENV ?= .venv
OLDEST_VENV ?= .venv-oldest
BIN := $(VENV)/bin
READY := $(VENV)/.ready
OLDEST_READY := $(OLDEST_VENV)/.ready
WORKERS ?= 2
# A file's tests share their launches, so each file stays with one worker.
IN_PARALLEL := --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-all test-oldest lint presets traces docs

$(READY): constraints.txt
$(READY): CONSTRAINTS := constraints.txt
$(OLDEST_READY): constraints-oldest.txt
$(OLDEST_READY): CONSTRAINTS := constraints-oldest.txt

$(READY) $(OLDEST_READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint $(CONSTRAINTS) torch
	$(@D)/bin/pip install --quiet --constraint $(CONSTRAINTS) --requirement requirements-dev.txt --editable ".[train,deepspeed]"
	$(@D)/bin/python -m compileall -q ckptlaunch
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest $(IN_PARALLEL) -m "not slow"

test-all: lint
	$(BIN)/pytest $(IN_PARALLEL)
	$(MAKE) test-oldest

# Launches and rehearsals with the oldest supported release of each library.
test-oldest: $(OLDEST_READY)
	$(OLDEST_VENV)/bin/pytest $(IN_PARALLEL) -m "not slow" tests/launch tests/runtime tests/rehearsal tests/project/test_patches.py

# Renders each preset's files again, after a change to the planner or the templates.
presets: $(READY)
	$(BIN)/python -m tests.support.render_presets

# Writes what the docs' commands print today back into the pages.
docs: $(READY)
	$(BIN)/python -m tests.support.doc_commands

# Traces the catalogue's models again, after a change to the tracer, the catalogue or the tested transformers.
traces: $(READY)
	$(BIN)/python -m ckptlaunch.models.ship_traces
