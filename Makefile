# Each target does its own set-up, in .venv. It needs only Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-pythons test-gpu test-lerobot bench

demo: .venv/demo-ready
	$(BIN)/python examples/demo.py

test: $(BIN)/tox
	$(BIN)/tox run

test-pythons: $(BIN)/tox
	$(BIN)/tox run -e py311,py312,py313

test-gpu: $(BIN)/tox
	$(BIN)/tox run -e gpu

test-lerobot: $(BIN)/tox
	$(BIN)/tox run -e lerobot

bench: $(BIN)/tox
	$(BIN)/tox run -e bench

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(BIN)/tox: | $(BIN)/python
	$(BIN)/python -m pip install --quiet "tox>=4.21"

.venv/demo-ready: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[fast,torch]" torch==2.13.0
	touch $@
