# Each target does its own set-up, in .venv. It needs only Python 3.11 or later, but for
# test-lerobot, which takes Python 3.12 and FFmpeg 7 from conda-forge.
PYTHON ?= python3
CONDA ?= $(or $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name)))),micromamba)
BIN := .venv/bin
LEROBOT := $(CURDIR)/.venv-lerobot
# torchcodec loads FFmpeg's shared libraries.
WITH_LEROBOT := HF_HUB_OFFLINE=1 LD_LIBRARY_PATH="$(LEROBOT)/lib" "$(LEROBOT)/bin/python"

.PHONY: demo test test-slow test-pythons test-gpu test-lerobot bench bench-lerobot

demo: .venv/demo-ready
	$(BIN)/python examples/demo.py

test: $(BIN)/tox
	$(BIN)/tox run-parallel --parallel-no-spinner

test-slow: $(BIN)/tox
	$(BIN)/tox run -e slow

test-pythons: $(BIN)/tox
	$(BIN)/tox run -e py311,py312,py313

test-gpu: $(BIN)/tox
	$(BIN)/tox run -e gpu

# lerobot pins PyAV 15, the oldest that we allow, so the tests of video run here too.
test-lerobot: .venv-lerobot/ready
	$(WITH_LEROBOT) -m pytest tests/lerobot tests/formats/test_video.py tests/formats/test_lerobot*.py

bench-lerobot: .venv-lerobot/ready
	$(WITH_LEROBOT) -m benchmarks lerobot

bench: $(BIN)/tox
	$(BIN)/tox run -e bench

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(BIN)/tox: | $(BIN)/python
	$(BIN)/python -m pip install --quiet "tox>=4.21"

.venv/demo-ready: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[fast,torch]" torch==2.13.0
	touch $@

.venv-lerobot/ready: setup.cfg
	rm -rf .venv-lerobot
	$(CONDA) create --yes --quiet --prefix "$(LEROBOT)" --override-channels --channel conda-forge \
		python=3.12 ffmpeg=7 pip
	"$(LEROBOT)/bin/python" -m pip install --quiet "lerobot[dataset,training]==0.6.1" \
		hypothesis pytest --editable ".[compression,lerobot,minari,rlds,zarr]"
	touch $@
