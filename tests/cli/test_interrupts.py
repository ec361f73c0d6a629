"""Ctrl-C that lands in a finalizer, where Python discards it, as it often does under h5py."""

import signal
import sys
import weakref

import pytest

import garage_batches as gb
from garage_batches.formats import hdf5
from tests.formats.files import minari_set


@pytest.fixture(params=["episode_0", "episode_9"])
def interrupting(request, tmp_path, monkeypatch):
    """A set whose first or last episode is the last to be opened, as Ctrl-C comes then."""
    minari_set(tmp_path / "set", *[{}] * 10)
    names, usual = [], hdf5.Hdf5.__getitem__

    def interrupted(file, name):
        names.append(name)
        if name == request.param:
            weakref.finalize(set(), signal.raise_signal, signal.SIGINT)
        return usual(file, name)

    monkeypatch.setattr(hdf5.Hdf5, "__getitem__", interrupted)
    handler, hook = signal.signal(signal.SIGINT, signal.default_int_handler), sys.unraisablehook
    yield
    signal.signal(signal.SIGINT, handler)
    assert (names[-1], sys.unraisablehook) == (request.param, hook)


@pytest.mark.parametrize("line", ["check set", "info set", "convert set out --to minari"])
def test_a_command_stops_at_once_and_leaves_nothing(run, interrupting, tmp_path, line):
    assert run(line) == (130, "", "garage-batches: error: Interrupted.\n")
    assert [path.name for path in tmp_path.iterdir()] == ["set"]


def test_read_raises_it(interrupting, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        gb.read(tmp_path / "set")
