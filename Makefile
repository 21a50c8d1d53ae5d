PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint

demo: .venv/installed
	$(BIN)/python main.py

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 -m "not slow"

test-slow: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 -m slow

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
