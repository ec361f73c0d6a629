# Each target does its own set-up, in .venv. It needs only Python 3.11 or later, but for
# test-lerobot, which takes Python 3.12 and FFmpeg 7 from conda-forge, and test-windows, which takes
# Python for Windows from there and needs Wine.
PYTHON ?= python3
CONDA ?= $(or $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name)))),micromamba)
BIN := .venv/bin
LEROBOT := $(CURDIR)/.venv-lerobot
# torchcodec loads FFmpeg's shared libraries.
WITH_LEROBOT := HF_HUB_OFFLINE=1 LD_LIBRARY_PATH="$(LEROBOT)/lib" "$(LEROBOT)/bin/python"
WINDOWS := $(CURDIR)/.venv-windows
# Wine lacks functions that numpy 2 calls in the C runtime, and that torch calls to place its
# threads. Z: is Wine's drive for /.
WINE := WINEPREFIX="$(WINDOWS)/wine" WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml=;ucrtbase=n,b" \
	WINEPATH="Z:$(WINDOWS)/python/Library/bin" KMP_AFFINITY=disabled OMP_NUM_THREADS=1 \
	GARAGE_BATCHES_REAL_DATA="$(GARAGE_BATCHES_REAL_DATA:%=Z:%)" wine
WINDOWS_PYTEST := $(WINE) "$(WINDOWS)/python/python.exe" -m pytest
WINDOWS_PIP := $(BIN)/python -m pip install --quiet --no-compile --platform win_amd64 \
	--python-version 3.11 --only-binary :all:

.PHONY: demo test test-slow test-pythons test-gpu test-lerobot test-windows bench bench-lerobot

demo: .venv/demo-ready
	$(BIN)/python examples/demo.py

test: $(BIN)/tox
	$(BIN)/tox run-parallel --parallel-no-spinner

test-slow: $(BIN)/tox
	$(BIN)/tox run -e slow

test-pythons: $(BIN)/tox
	$(BIN)/tox run -e py311,py312,py313,py314
	$(BIN)/tox run -e oldest -- tests

test-gpu: $(BIN)/tox
	$(BIN)/tox run -e gpu

# lerobot pins PyAV 15, the oldest that we allow, so the tests of video run here too.
test-lerobot: .venv-lerobot/ready
	$(WITH_LEROBOT) -m pytest tests/lerobot tests/formats/test_video.py tests/formats/test_lerobot*.py

# Python does not start under Wine if its output is a file, so it writes to a pipe. Only the
# README's examples get torch.
test-windows: SHELL := bash -o pipefail
test-windows: .venv-windows/ready
	PYTHONPATH="Z:$(CURDIR)" $(WINDOWS_PYTEST) $(TESTS) </dev/null 2>&1 | cat
	PYTHONPATH="Z:$(CURDIR);Z:$(WINDOWS)/torch" $(WINDOWS_PYTEST) tests/test_docs.py -k readme </dev/null 2>&1 | cat

bench-lerobot: .venv-lerobot/ready
	$(WITH_LEROBOT) -m benchmarks lerobot curating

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

# Python 3.12 and later make calls that Wine 8 lacks.
.venv-windows/ready: setup.cfg | $(BIN)/python
	command -v wine >/dev/null || (apt-get update && apt-get install --yes --no-install-recommends wine wine64)
	rm -rf .venv-windows
	CONDA_SUBDIR=win-64 $(CONDA) create --yes --quiet --prefix "$(WINDOWS)/python" \
		--override-channels --channel conda-forge python=3.11
	$(WINDOWS_PIP) --target "$(WINDOWS)/torch" torch==2.13.0 --no-deps \
		filelock jinja2 markupsafe mpmath networkx setuptools sympy
	$(WINDOWS_PIP) --target "$(WINDOWS)/python/Lib/site-packages" \
		attrs av colorama fsspec google-crc32c gymnasium h5py hypothesis matplotlib numba numpy pandas \
		pillow pyarrow pytest simplejpeg tqdm tzdata zarr zstandard
	$(WINE) winecfg -v win10
	touch $@
