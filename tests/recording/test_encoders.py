"""Frames are encoded in the background: slowly, not at all, or with an error."""

import errno
import threading
import tracemalloc

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.collect import background
from garage_batches.files import writing
from garage_batches.files.containers import video, video_encoder
from garage_batches.files.spool import Spool
from tests.recording.demos import FORMATS, assert_holds, open_writer, record, spec_of, step

both = pytest.mark.parametrize("format", FORMATS)
ENCODERS = {"dataset": Spool, "lerobot": video_encoder.Encoder}


def before_encoding(monkeypatch, format, function):
    add = ENCODERS[format].add
    monkeypatch.setattr(ENCODERS[format], "add", lambda *given: (function(), add(*given)))


def disk_is_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def encoder_threads():
    threads = [x for x in threading.enumerate() if x.name.startswith("encoder of")]
    for thread in threads:
        thread.join(5)
    return [thread for thread in threads if thread.is_alive()]


@both
def test_add_waits_for_an_encoder_that_is_behind_and_drops_nothing(tmp_path, monkeypatch, format):
    monkeypatch.setattr(background, "_BACKLOG_FRAMES", (4, 4))
    added, may_encode, is_ahead = [], threading.Event(), threading.Event()

    def produce():
        for t in range(20):
            writer.add(*step(0, t))
            added.append(t)
            if t == 3:
                is_ahead.set()

    with open_writer(tmp_path, format) as writer:
        before_encoding(monkeypatch, format, may_encode.wait)
        record(writer, 0, 0, "open")
        (producer := threading.Thread(target=produce)).start()
        try:
            assert is_ahead.wait(60), "add waits although there is room"
            producer.join(0.1)
            assert len(added) <= 5  # a video's encoder takes two frames at a time
        finally:
            may_encode.set()
            producer.join()
    assert_holds(gb.read(tmp_path), {0: 20})


@both
@pytest.mark.parametrize("call", ["add", "end", "start", "close"])
def test_an_encoders_error_reaches_the_caller(tmp_path, monkeypatch, format, call):
    monkeypatch.setattr(background, "_BACKLOG_FRAMES", (4, 4))
    writer = open_writer(tmp_path, format)
    record(writer, 0, 2)
    calls = {
        "add": lambda: [writer.add(*step(9, t)) for t in range(1, 9)],
        "end": writer.end,
        "start": lambda: record(writer, 8, 0),
        "close": writer.close,
    }
    with monkeypatch.context() as patch:
        before_encoding(patch, format, disk_is_full)
        record(writer, 9, 1, "open")
        message = r"Encoding observations\['images.top'\] failed, so the open run is dropped.*space"
        with pytest.raises(gb.StorageError, match=message) as caught:
            calls[call]()
    assert caught.value.__cause__.errno == errno.ENOSPC
    with open_writer(tmp_path, format) if call == "close" else writer as writer:
        record(writer, 1, 2)
    assert_holds(gb.read(tmp_path), {0: 2, 1: 2})
    assert not encoder_threads()


@both
@pytest.mark.parametrize("retry", ["end", "close"])
def test_a_run_that_could_not_be_stored_is_kept_for_another_try(
    tmp_path, monkeypatch, format, retry
):
    writer = open_writer(tmp_path, format)
    record(writer, 0, 2, "open")
    with monkeypatch.context() as patch:
        patch.setattr(writing, "sync", disk_is_full)
        for call in (lambda: writer.add(*step(0, 2, terminated=True)), getattr(writer, retry)):
            with pytest.raises(gb.StorageError, match="No space"):
                call()
    getattr(writer, retry)()
    assert_holds(gb.read(tmp_path), {0: 3})
    writer.close()


@pytest.mark.parametrize(
    ("format", "compression"), [("dataset", None), ("dataset", "zstd"), ("lerobot", "h264")]
)
def test_frames_do_not_stay_in_memory(tmp_path, monkeypatch, format, compression):
    monkeypatch.setattr(background, "_BACKLOG_FRAMES", (2, 2))
    spec, length = spec_of((240, 320, 3)), 80
    arguments = step(0, 0, spec)
    with open_writer(tmp_path, format, spec, compression=compression) as writer:
        record(writer, 0, 1)
        tracemalloc.start()
        try:
            writer.start(arguments[1])
            for _ in range(length):
                writer.add(*arguments)
            writer.end()
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < length * 240 * 320 * 3 / 4
    assert gb.Dataset(tmp_path).lengths.tolist() == [1, length]


@pytest.mark.parametrize("compression", [None, "h264", "av1"])
def test_a_video_is_encoded_once_with_a_key_frame_at_every_other(
    tmp_path, monkeypatch, compression
):
    with open_writer(tmp_path, "lerobot", spec_of((64, 64, 3)), compression=compression) as writer:
        monkeypatch.setattr(video.Video, "decoder", None)
        still = step(0, 0, writer.env_spec)
        writer.start(still[1])
        for _ in range(7):
            writer.add(*still)
    with pytest.importorskip("av").open(str(next(tmp_path.rglob("*.mp4")))) as container:
        keys = {packet.pts: packet.is_keyframe for packet in container.demux() if packet.size}
    assert [keys[time] for time in sorted(keys)] == (np.arange(7) % 2 == 0).tolist()
