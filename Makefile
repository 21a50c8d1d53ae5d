PYTHON ?= python3
BIN := .venv/bin
# The newest Python for which the PyTorch in .venv has wheels.
NEWEST_PYTHON ?= 3.14
NEWEST := .venv/python$(NEWEST_PYTHON)

.PHONY: demo test test-slow test-newest-python lint

demo: .venv/installed
	$(BIN)/python main.py

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 -m "not slow"

test-slow: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 -m slow

test-newest-python: $(NEWEST)/installed
	$(NEWEST)/bin/python -m pytest tests/test_processes.py tests/test_sacred.py tests/test_decoding.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .venv/typed && ln -sfn ../.. .venv/typed/cpc_speech  # mypy goes by folder names
	cd .venv/typed && ../bin/mypy --config-file cpc_speech/pyproject.toml
	cd .venv/typed && ../bin/lint-imports --no-cache --config cpc_speech/pyproject.toml

.venv/installed: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	touch $@

.venv/installed-dev: requirements-dev.txt .venv/installed
	$(BIN)/pip install -r requirements.txt -r requirements-dev.txt
	touch $@

$(NEWEST)/installed: .ci/install-python .venv/installed
	.ci/install-python $(NEWEST_PYTHON) $(NEWEST)
	touch $@
