"""Ctrl-C that is discarded where it lands, as it often is under h5py."""

import contextlib
import signal
import sys
import weakref

import pytest

import garage_batches as gb
from garage_batches.files.containers import hdf5
from tests.formats.files import minari_set

TIRED = """
import itertools, signal
calls = itertools.count()

def act(observation):
    if next(calls) == 7:
        signal.raise_signal(signal.SIGINT)
    return 0
"""


def in_a_finalizer():
    weakref.finalize(set(), signal.raise_signal, signal.SIGINT)


def in_a_library():
    with contextlib.suppress(BaseException):
        signal.raise_signal(signal.SIGINT)


@pytest.fixture(params=[in_a_finalizer, in_a_library])
def interrupt(request):
    return request.param


@pytest.fixture(params=["episode_0", "episode_9"])
def interrupting(request, interrupt, tmp_path, monkeypatch):
    """A set whose first or last episode is the last to be opened, as Ctrl-C comes then."""
    minari_set(tmp_path / "set", *[{}] * 10)
    names, usual = [], hdf5.Hdf5.__getitem__

    def interrupted(file, name):
        names.append(name)
        if name == request.param:
            interrupt()
        return usual(file, name)

    monkeypatch.setattr(hdf5.Hdf5, "__getitem__", interrupted)
    handler, hook = signal.signal(signal.SIGINT, signal.default_int_handler), sys.unraisablehook
    yield
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert (names[-1], sys.unraisablehook) == (request.param, hook)


@pytest.mark.parametrize("line", ["check set", "info set", "convert set out --to minari"])
def test_a_command_stops_at_once_and_leaves_nothing(run, interrupting, tmp_path, line):
    assert run(line) == (130, "", "garage-batches: error: Interrupted.\n")
    assert [path.name for path in tmp_path.iterdir()] == ["set"]


@pytest.mark.parametrize("interrupt", [in_a_finalizer])
def test_read_raises_it_with_no_handler_of_its_own(interrupting, tmp_path, monkeypatch):
    usual, handlers = hdf5.Hdf5.__getitem__, set()

    def watched(file, name):
        handlers.add(signal.getsignal(signal.SIGINT))
        return usual(file, name)

    monkeypatch.setattr(hdf5.Hdf5, "__getitem__", watched)
    with pytest.raises(KeyboardInterrupt):
        gb.read(tmp_path / "set")
    assert handlers == {signal.default_int_handler}


def test_collect_still_converts_the_finished_episodes(run, tmp_path):
    pytest.importorskip("pyarrow")
    (tmp_path / "tired.py").write_text(TIRED)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    line = "collect CartPole-v1 --episodes 9 --max-episode-length 3 --policy tired:act"
    status = run(f"{line} --out a.parquet")[0]
    signal.signal(signal.SIGINT, handler)
    assert (status, gb.read("a.parquet").lengths.tolist()) == (130, [3, 3])
