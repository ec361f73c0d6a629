"""Batches of 64, shuffled over a whole set of 640 x 480 frames, with 30 ms for each request.

    python -m benchmarks.remote [--gigabytes 2] [--batches 20] [--scheme hf|s3]

A sample is one frame and 16 actions, from a `WindowSampler` with no loader workers. The peer is the
same draw from the local folder. The server is the tests' own, in another process on this machine.

- LeRobot: v3.0 with lerobot's default video, AV1 with a key frame every 2. A frame needs its own
  packet and those back to its key frame.
- JPEG: our own format. A frame needs its own bytes.
- Cold: the cache is empty. Warm: the same draws from a new opening, with nothing in memory.
- The first batch counts all that opening fetched too.

Both sets repeat one clip: a real arm's with GARAGE_BATCHES_REAL_DATA, or else a made-up one.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import simplejpeg
from gymnasium import spaces

import garage_batches as gb
from benchmarks.harness import Row, median_round, report
from garage_batches.files.containers import video_encoder
from garage_batches.files.remote.ranges import MEMORY
from garage_batches.store.codecs import JPEG_QUALITY
from tests.formats.lerobot_files import CAMERA, FPS, edit_info, lerobot_set, video_file
from tests.remote.isolation import is_isolated, run_isolated, why_unavailable
from tests.remote.servers import Server

SIZE, CLIP, BATCH, LATENCY = (480, 640), 60, 64, 0.03
FILE_BYTES = 200e6  # at which lerobot starts another video


def clip():
    real = Path(os.environ.get("GARAGE_BATCHES_REAL_DATA", "absent"))
    if videos := sorted(real.glob("lerobot/v21-cr5-part/videos/*/*/*.mp4")):
        with av.open(videos[0]) as container:
            frames = itertools.islice(container.decode(video=0), CLIP)
            return np.stack([frame.to_ndarray(format="rgb24") for frame in frames])
    scene = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)
    scene = scene.repeat(16, 0).repeat(16, 1)
    return np.stack([scene[i : i + SIZE[0], 3 * i : 3 * i + SIZE[1]] for i in range(CLIP)])


def lerobot(folder, frames, size):
    """Returns the bytes that each frame of the clip needs. Its number is a row's first action."""
    with contextlib.closing(
        video_encoder.Encoder(folder.with_suffix(".mp4"), SIZE, FPS, video_encoder.AV1)
    ) as out:
        out.add(frames)
    with av.open(folder.with_suffix(".mp4")) as source:
        stream = source.streams.video[0]
        packets = [(bytes(p), p.is_keyframe) for p in source.demux(stream) if p.size]
        files = max(2, int(np.ceil(size / FILE_BYTES)))
        repeats = int(np.ceil(size / files / 2 / sum(len(data) for data, _ in packets)))

        def rows(_, numbers):
            return {"action": np.float32([np.arange(len(numbers)) % CLIP] * 3).T}

        lerobot_set(folder, "v3.0", [repeats * CLIP] * 2 * files, None, rows=rows)
        for path in folder.glob("data/*/*"):  # with row groups of a usual size
            pq.write_table(pq.read_table(path), path, row_group_size=1000)
        video_file(folder, 0).parent.mkdir(parents=True)
        with av.open(video_file(folder, 0), "w") as target:
            copy = target.add_stream_from_template(stream, opaque=True)
            for number, (data, is_key) in enumerate(packets * repeats * 2):
                packet = av.Packet(data)
                packet.stream, packet.is_keyframe, packet.time_base = (
                    copy,
                    is_key,
                    1 / stream.average_rate,
                )
                packet.pts, packet.dts, packet.duration = number, number, 1
                target.mux(packet)
    for number in range(1, files):
        video_file(folder, number).hardlink_to(video_file(folder, 0))
    edit_info(folder, lambda info: info["features"].update({CAMERA: {"dtype": "video"}}))
    needs = []
    for data, is_key in packets:
        needs.append(len(data) + (0 if is_key else needs[-1]))
    return np.array(needs)


def jpeg(folder, frames, size):
    """As `lerobot`."""
    needs = np.array([len(simplejpeg.encode_jpeg(x, JPEG_QUALITY, fastdct=False)) for x in frames])
    one = gb.EpisodeBatch(
        env_spec=gb.EnvSpec(spaces.Box(0, 255, (*SIZE, 3), np.uint8), spaces.Box(0, CLIP, (3,))),
        observations=frames,
        last_observations=frames[-1:],
        actions=np.float32([np.arange(CLIP)] * 3).T,
        rewards=np.ones(CLIP),
        terminals=np.arange(CLIP) == CLIP - 1,
        lengths=np.array([CLIP]),
    )
    gb.save(one, folder.with_suffix(".one"), compression="jpeg")
    with gb.Dataset(folder.with_suffix(".one")) as stored:
        copies = stored.select([0] * int(np.ceil(size / needs.sum())))
        gb.save(copies, folder, compression="jpeg")
    return needs


def serve(pipe, root, folder, scheme):
    server = Server(root)
    server.latency, url = LATENCY, server.put(folder, scheme)
    pipe.send((url, server.options(url) or {"endpoint": server.endpoint}))
    while pipe.recv():
        pipe.send(server.sent())


def sampler_of(path, **options):
    offsets = {"observations": [0], "actions": range(16)}
    return gb.WindowSampler(gb.Dataset(path, **options), offsets=offsets, padding="repeat", seed=0)


def rounds(remote, local, batches):
    """The seconds of each draw from both, and the frames of the clip that they drew."""
    times, drawn = [], []
    for _ in range(batches):
        start = time.perf_counter()
        ours = remote.sample(BATCH)
        middle = time.perf_counter()
        theirs = local.sample(BATCH)
        times.append((middle - start, time.perf_counter() - middle))
        assert ours == theirs
        drawn += ours.actions[:, 0, 0].astype(int).tolist()
    return times, drawn


def measure(name, build, frames, arguments):
    with tempfile.TemporaryDirectory() as scratch:
        needs = build(folder := Path(scratch, "set"), frames, arguments.gigabytes * 1e9)
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        pipe, other = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        served = (other, scratch, folder, arguments.scheme)
        (server := context.Process(target=serve, args=served, daemon=True)).start()
        url, options = pipe.recv()
        options = {"storage_options": options, "cache": Path(scratch, "cache")}

        def sent():
            pipe.send(True)
            return pipe.recv()

        for state, target in (("cold", 1 / 0.6), ("warm", 1.1)):
            MEMORY.clear()
            remote, local = sampler_of(url, **options), sampler_of(folder)
            rounds(remote, local, 1)
            first = sent()
            times, drawn = rounds(remote, local, arguments.batches)
            yield median_round(f"{name}: a batch, {state}", times, "local", target)
            if state == "cold":
                yield Row(
                    f"{name}: bytes fetched", sent() - first, "needed", needs[drawn].sum(), 3, "B"
                )
                yield Row(f"{name}: bytes up to the first batch", first, "the set", size, 0.02, "B")
        pipe.send(False)
        server.join()


def run(arguments):
    warnings.simplefilter("ignore", gb.DataWarning)
    frames = clip()
    for name, build in (("LeRobot", lerobot), ("JPEG", jpeg)):
        if arguments.only in (None, name):
            yield from measure(name, build, frames, arguments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--batches", type=int, default=20)
    parser.add_argument("--scheme", choices=["hf", "s3"], default="hf")
    parser.add_argument("--only", choices=["LeRobot", "JPEG"])
    given = parser.parse_args()
    if is_isolated():
        report(run(given))
    elif reason := why_unavailable():
        print(f"Skipped: {reason}.")
    else:
        sys.exit(run_isolated("-m", "benchmarks.remote", *sys.argv[1:]).returncode)
