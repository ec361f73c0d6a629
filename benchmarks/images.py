"""Compressed frames of real data: PushT (24,644 of 96 x 96) and a camera (412 of 640 x 480).

Both are found under GARAGE_BATCHES_REAL_DATA, and their rows are skipped without it.

- size: all the files of the folder against the arrays in memory. zstd is checked to be exact.
- sample: 64 windows of 2 frames and 16 actions from a `Dataset` in the page cache. One peer only
  decodes 128 frames, in neighbouring pairs, from bytes in memory into one new array, with the
  codec's library. The other reads the same windows from the authors' zarr store.
- views: opening, filtering by an episode info, splitting and attaching returns, with any decoding
  made an error. The peak memory is against that for the same steps with frames of 8 x 8.
- memory, with `--gigabytes N` only: the peak resident memory, mapped files included, of a process
  that writes so many raw gigabytes of camera frames with zstd, of `garage-batches convert` making
  them JPEG, and of one that samples both. It needs half that size on disk.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import av
import numpy as np
import simplejpeg
import zarr
import zstandard
from gymnasium import spaces

import garage_batches as gb
from benchmarks.harness import Row, best_times, peak_bytes, race, report
from garage_batches import cli
from garage_batches.store import codecs

REAL = Path(os.environ.get("GARAGE_BATCHES_REAL_DATA", "absent"))
PUSHT = REAL / "zarr/pusht-v2"
VIDEOS = sorted(REAL.glob("lerobot/v21-cr5-part/videos/*/*/*.mp4"))
WINDOWS = 64
OFFSETS = {"observations": [-1, 0], "actions": range(-1, 15)}


def episodes(frames, states, actions, ends):
    """Episodes that stop at these rows, each with its last observation repeated."""
    observations, lasts = {"image": frames, "state": states}, np.asarray(ends) - 1
    image, state, action = (
        spaces.Box(0, 255, frames.shape[1:], np.uint8),
        spaces.Box(-np.inf, np.inf, states.shape[1:]),
        spaces.Box(-np.inf, np.inf, actions.shape[1:]),
    )
    return gb.EpisodeBatch(
        env_spec=gb.EnvSpec(spaces.Dict(image=image, state=state), action),
        observations=observations,
        last_observations={key: x[lasts] for key, x in observations.items()},
        actions=actions,
        rewards=np.ones(len(frames), np.float32),
        terminals=np.isin(np.arange(len(frames)), lasts),
        lengths=np.diff(ends, prepend=0),
        episode_infos={"operator": np.arange(len(ends)) % 3},
    )


def filmed(video):
    with av.open(video) as container:
        stream = container.streams.video[0]
        context = stream.codec_context
        frames = np.empty((stream.frames, context.height, context.width, 3), np.uint8)
        for row, frame in enumerate(container.decode(stream)):
            frames[row] = frame.to_ndarray(format="rgb24")
    joints = np.zeros((len(frames), 7), np.float32)
    return episodes(frames, joints, joints, [len(frames)])


def sampler(folder):
    return gb.WindowSampler(gb.Dataset(folder), offsets=OFFSETS, padding="repeat", seed=0)


def bare_decoding(frames, compression):
    if compression == "zstd":
        encoded = list(map(zstandard.ZstdCompressor().compress, frames))
        decompress = zstandard.ZstdDecompressor().decompress

        def decode(data, out):
            out[:] = np.frombuffer(decompress(data), np.uint8)
    else:
        encoded = [simplejpeg.encode_jpeg(x, codecs.JPEG_QUALITY, fastdct=False) for x in frames]

        def decode(data, out):
            simplejpeg.decode_jpeg(data, buffer=out)

    rng = np.random.default_rng(0)

    def sample():
        rows = rng.integers(len(frames) - 1, size=(WINDOWS, 1)) + np.arange(2)
        decoded = np.empty((rows.size, frames[0].size), np.uint8)
        for row, out in zip(rows.ravel().tolist(), decoded, strict=True):
            decode(encoded[row], out)

    return sample


def stored(name, batch, folder, compression, target):
    gb.save(batch, folder, compression=compression)
    assert compression == "jpeg" or gb.load(folder) == batch
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    raw = sum(x.nbytes for x in (*batch.observations.values(), batch.actions, batch.rewards))
    return Row(f"{name} with {compression}", size, "raw", raw, target, "B")


def pusht(folder):
    store = zarr.open_group(PUSHT, mode="r")
    arrays = [store[f"data/{name}"] for name in ("img", "state", "action")]
    batch = episodes(*(x[:] for x in arrays), store["meta/episode_ends"][:])
    yield stored("PushT", batch, folder / "pusht", "zstd", 0.04)
    windows, rng = sampler(folder / "pusht"), np.random.default_rng(0)

    def from_zarr():
        for row in rng.integers(batch.num_steps - 16, size=WINDOWS).tolist():
            for x, count in zip(arrays, (2, 2, 16), strict=True):
                x[row : row + count]

    work, bare = "sample 64 PushT windows", bare_decoding(batch.observations["image"], "zstd")
    yield race(work, lambda: windows.sample(WINDOWS), "bare zstd", bare, 1.5, rounds=25)
    ours, theirs = best_times(lambda: windows.sample(WINDOWS), from_zarr, rounds=3)
    yield Row(work, ours, "zarr", theirs, 0.05)
    small = batch.observations["image"][:, :8, :8], arrays[1][:], batch.actions
    gb.save(episodes(*small, batch.lengths.cumsum()), folder / "small", compression="zstd")
    with mock.patch.object(
        codecs.Codec, "decode_into", side_effect=AssertionError("a frame was read")
    ):
        prepare(folder / "small")  # which imports and compiles
        ours, theirs = (peak_bytes(lambda x=x: prepare(folder / x)) for x in ("pusht", "small"))
    yield Row("open, filter, split and attach returns", ours, "8 x 8 frames", theirs, 1.5, "B")


def prepare(folder):
    dataset = gb.Dataset(folder)
    dataset = dataset.select(dataset.episode_infos_by_episode["operator"] != 0)
    for side in gb.train_val_split(dataset, 0.1, seed=0, lazy=True):
        side.with_agent_infos(returns=gb.returns_to_go(side, gamma=0.99))


def camera(folder):
    once = gb.EpisodeBatch.concatenate(*map(filmed, VIDEOS))
    for compression in ("zstd", "jpeg"):
        yield stored("camera frames", once, folder / compression, compression, None)
        # Listed many times, so that a sample does not draw the same frames twice.
        many = gb.Dataset.concatenate(*(gb.Dataset(folder / compression) for _ in range(16)))
        windows = gb.WindowSampler(many, offsets=OFFSETS, padding="repeat", seed=0)
        bare = bare_decoding(once.observations["image"], compression)
        work, name = f"sample 64 camera windows with {compression}", f"bare {compression}"
        yield race(work, lambda x=windows: x.sample(WINDOWS), name, bare, 1.5, rounds=5)


def write(folder, gigabytes):
    episode = filmed(VIDEOS[0])
    with gb.DatasetWriter(folder / "large zstd", episode.env_spec, compression="zstd") as writer:
        while writer.num_steps * episode.observations["image"][0].size < gigabytes * 1e9:
            writer.append(episode[[0]])  # a copy, as a new episode would be


def convert(folder, gigabytes):
    source, target = str(folder / "large zstd"), str(folder / "large jpeg")
    with contextlib.redirect_stdout(io.StringIO()):
        assert cli.main(["convert", source, target, "--compression", "jpeg"]) == 0


def sample(folder, gigabytes):
    for windows in (sampler(folder / "large zstd"), sampler(folder / "large jpeg")):
        for _ in range(len(windows) // WINDOWS // 2):  # as many frames as there are
            windows.sample(WINDOWS)


def peak_resident_bytes(job, *arguments):
    job(*arguments)
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def memory(folder, gigabytes):
    for job in (write, convert, sample):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peak = pool.apply(peak_resident_bytes, (job, folder, gigabytes))
        work = f"memory to {job.__name__} {gigabytes:g} GB of raw frames"
        yield Row(work, peak, "the limit", 1e9, 1, "B")


def run(gigabytes=None):
    with tempfile.TemporaryDirectory() as folder:
        if PUSHT.exists() and not gigabytes:
            yield from pusht(Path(folder))
        if VIDEOS:
            yield from memory(Path(folder), gigabytes) if gigabytes else camera(Path(folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, help="measure only memory, at this size")
    report(run(parser.parse_args().gigabytes))
