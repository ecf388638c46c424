PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PYTEST := -m pytest -q -n 2

.PHONY: demo test test-models test-gpu test-install test-versions test-oldest test-newest test-vision lint docs bench

$(READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt
	$(BIN)/pip install -q --no-deps -e .
	touch $@

demo: $(READY)
	$(BIN)/python examples/digits_lightning.py
	$(BIN)/python examples/digits_skorch.py
	$(BIN)/python examples/rehearse_gpu.py
	$(BIN)/python examples/digits_loop.py
	$(BIN)/python examples/suspect_row.py
	$(BIN)/python examples/late_crash.py
	$(BIN)/python examples/late_nan.py
	$(BIN)/python examples/out_of_memory.py

test: $(READY)
	$(BIN)/python $(PYTEST)

test-models: $(READY)
	$(BIN)/python -m pytest -q -m models

test-gpu: $(READY)
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'this torch sees no GPU')"
	$(BIN)/python -m pytest -q -m gpu

test-install: $(READY)
	$(BIN)/python -m pytest -q -m install

test-versions: test-oldest test-newest

# Each of these gets an environment of its own, since it needs another torch.
test-oldest test-newest: test-%: .venvs/%/.ready
	.venvs/$*/bin/python $(PYTEST)

test-vision: .venvs/vision/.ready
	.venvs/vision/bin/python -m pytest -q tests/stored_data/test_image_folder.py

.venvs/%/.ready: tests/environments/%.txt pyproject.toml
	$(PYTHON) -m venv .venvs/$*
	.venvs/$*/bin/python -m pip install -q --upgrade -r $<
	.venvs/$*/bin/python -m pip install -q --no-deps -e .
	touch $@

.PRECIOUS: .venvs/%/.ready

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(READY)
	$(BIN)/python -P tests/support/rules_page.py > docs/rules.md

# The peers go in a folder of their own, so that the tests never see them.
.venvs/peers/.ready: benchmarks/peers.txt $(READY)
	$(BIN)/pip install -q --no-deps --upgrade --target .venvs/peers -r $<
	touch $@

bench: .venvs/peers/.ready
	PYTHONPATH=.venvs/peers $(BIN)/python benchmarks/steps.py
	PYTHONPATH=.venvs/peers $(BIN)/python benchmarks/comparison.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/scan.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/evidence.py
	$(BIN)/python benchmarks/failures.py
