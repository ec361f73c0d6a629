"""Small LeRobot folders, built from the format's description with pyarrow, PyAV and Pillow.

Every row has a number, 100 times its episode plus its step, in its state, its action and its frame.
"""

import io
import json
from fractions import Fraction

import numpy as np
from gymnasium import spaces

import garage_batches as gb
from tests.builders import FIRST, MID, TERMINAL, TIMEOUT, runs

FPS, SIZE, CAMERA = 10, (32, 48), "observation.images.top"
TASKS = ["open the door", "close it"]

_BITS = 12


def frames_of(numbers, size=SIZE):
    """Frames whose black and white stripes spell numbers, so that lossy coding keeps them."""
    bits = (np.asarray(numbers)[:, None] >> (np.arange(size[1]) * _BITS // size[1])) & 1
    return np.broadcast_to(np.uint8(255 * bits)[:, None, :, None], (len(bits), *size, 3)).copy()


def numbers_in(frames):
    """The numbers that channel-last frames spell."""
    middles = ((np.arange(_BITS) + 0.5) * frames.shape[-2] / _BITS).astype(int)
    return ((frames[..., 0, middles, 1] > 127) @ (1 << np.arange(_BITS))).tolist()


def row_numbers(lengths):
    """The number of every row of episodes, which are a dict by index or a list."""
    pairs = lengths.items() if isinstance(lengths, dict) else enumerate(lengths)
    return [100 * episode + step for episode, length in pairs for step in range(length)]


def save_video(path, numbers, *, rate=FPS, times=None, size=SIZE, codec="libx264", **options):
    """`times` are in units of 1 / rate. By default there are B-frames, and few key frames.

    With `grain`, the stripes have a texture that moves, so that any loss shows.
    """
    import av

    grain = np.random.default_rng(0).integers(options.pop("grain", 0) + 1, size=(*size, 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    muxing = {"movflags": options.pop("movflags")} if "movflags" in options else {}
    with av.open(str(path), "w", options=muxing) as container:
        stream = container.add_stream(codec, Fraction(rate), {"g": "8", "threads": "1"} | options)
        stream.codec_context.height, stream.codec_context.width = size
        for i, pixels in enumerate(frames_of(numbers, size)):
            textured = pixels ^ np.roll(grain, i, 1).astype(np.uint8)
            frame = av.VideoFrame.from_ndarray(textured, "rgb24")
            frame.pts = i if times is None else times[i]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def png(pixels, format="PNG"):
    from PIL import Image

    Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return {"bytes": file.getvalue(), "path": "frame.png"}


def lerobot_set(folder, version="v3.0", lengths=(5, 3, 4), camera="video", *, rows=None, **info):
    """`camera` is "video", "image" or None. In v3.0, two episodes share each file.

    `rows(episode, numbers)` gives an episode's other columns, and None for those to leave out.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    is_v3, files, records, features = version == "v3.0", {}, [], {}
    for episode, length in enumerate(lengths):
        numbers, start = np.array(row_numbers({episode: length})), sum(lengths[:episode])
        columns = {
            "observation.state": np.float32([numbers, -numbers]).T,
            "action": np.float32([numbers] * 3).T,
            "timestamp": np.float32(np.arange(length) / FPS),
            "frame_index": np.arange(length),
            "episode_index": np.full(length, episode),
            "index": start + np.arange(length),
            "task_index": np.full(length, episode % 2),
            CAMERA: list(map(png, frames_of(numbers))) if camera == "image" else None,
        } | (rows(episode, numbers) if rows else {})
        columns = {name: x for name, x in columns.items() if x is not None}
        for name, x in columns.items():
            dtype = x.dtype.name if isinstance(x, np.ndarray) else "string"
            features[name] = {"dtype": dtype, "shape": list(getattr(x, "shape", [])[1:]) or [1]}
        table = pa.table({name: _arrow(x, pa) for name, x in columns.items()})
        together = files.setdefault(episode // 2 if is_v3 else episode, [])
        before = sum(len(other) for other, _ in together)
        together.append((table, numbers))
        records.append({"episode_index": episode, "tasks": [TASKS[episode % 2]], "length": length})
        if is_v3:
            where = {"chunk_index": 0, "file_index": episode // 2}
            span = {"from_timestamp": before / FPS, "to_timestamp": (before + length) / FPS}
            records[-1] |= {"dataset_from_index": start, "dataset_to_index": start + length}
            records[-1] |= {f"data/{key}": x for key, x in where.items()}
            records[-1] |= {f"videos/{CAMERA}/{key}": x for key, x in (where | span).items()}
    for number, together in files.items():
        data_file(folder, number, version).parent.mkdir(parents=True, exist_ok=True)
        table = pa.concat_tables([table for table, _ in together], promote_options="permissive")
        pq.write_table(table, data_file(folder, number, version), row_group_size=4)
        if camera == "video":
            save_video(video_file(folder, number, version), np.hstack([x for _, x in together]))
    if camera:
        names = ["height", "width", "channels"]
        features[CAMERA] = {"dtype": camera, "shape": [*SIZE, 3], "names": names}
    (folder / "meta").mkdir()
    if is_v3:
        (folder / EPISODES).parent.mkdir(parents=True)
        pq.write_table(pa.Table.from_pylist(records), folder / EPISODES)
        tasks = pa.table({"task_index": [0, 1], "__index_level_0__": TASKS})
        pq.write_table(tasks, folder / "meta/tasks.parquet")
    else:
        tasks = [{"task_index": i, "task": task} for i, task in enumerate(TASKS)]
        for name, lines in (("episodes", records), ("tasks", tasks)):
            (folder / f"meta/{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    usual = {"codebase_version": version, "fps": FPS, "robot_type": "arm", "features": features}
    usual |= {"total_episodes": len(lengths), "total_frames": sum(lengths)}
    usual |= dict(zip(("data_path", "video_path"), _V3 if is_v3 else _V2, strict=True))
    (folder / "meta/info.json").write_text(json.dumps(usual | info))
    return folder


def language(episode, numbers):
    """`rows` for lerobot's two lists of messages. The first episode has no event."""
    message = {"role": "assistant", "content": f"plan é {episode}", "style": "plan"}
    plans = [message | {"timestamp": 0.5, "camera": None, "tool_calls": None}] * (episode + 1)
    say = {"type": "function", "function": {"name": "say", "arguments": {"text": "Done."}}}
    event = message | {"content": None, "style": None, "camera": None, "tool_calls": [say]}
    events = [[event] * (episode > 0 and step == 1) for step in range(len(numbers))]
    return {"language_persistent": [plans] * len(numbers), "language_events": events}


MODALITY = {"state": {"arm": {"start": 0, "end": 2}}, "annotation": {"task": {}, "validity": {}}}


def annotated_set(folder, tasks, numbers):
    """GR00T's layout: an episode of 2 steps for each number, whose annotations index the tasks."""

    def rows(episode, _):
        chosen, valid = np.full(2, numbers[episode]), np.full(2, tasks.index("valid"))
        return {"task_index": chosen, "annotation.task": chosen, "annotation.validity": valid}

    lerobot_set(folder, "v2.0", [2] * len(numbers), None, rows=rows)
    lines = (json.dumps({"task_index": i, "task": task}) for i, task in enumerate(tasks))
    (folder / "meta/tasks.jsonl").write_text("\n".join(lines))
    (folder / "meta/modality.json").write_text(json.dumps(MODALITY))
    return folder


def depth_set(folder, millimetres, unit="mm", use_log=True):
    """One episode, whose video has a frame of 12-bit codes for each depth."""
    import av

    scale = (lambda x: np.log(x + 1.5)) if use_log else (lambda x: x)
    shares = (scale(np.array(millimetres) / 1000) - scale(0.1)) / (scale(4) - scale(0.1))
    with av.open(str(video_file(lerobot_set(folder, lengths=[len(shares)]), 0)), "w") as container:
        stream = container.add_stream(
            "libx265", FPS, {"x265-params": "lossless=1:bframes=0:log-level=none"}
        )
        stream.height, stream.width, stream.pix_fmt = 64, 72, "gray12le"
        for i, code in enumerate(np.rint(4095 * shares)):
            frame = av.VideoFrame(72, 64, "gray12le")
            np.frombuffer(frame.planes[0], np.uint16)[:] = code
            frame.pts = i
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    video = {
        "pix_fmt": "gray12le",
        "depth_min": 0.1,
        "depth_max": 4,
        "shift": 1.5,
        "use_log": use_log,
    }
    info = {f"video.{key}": x for key, x in video.items()} | {
        "is_depth_map": True,
        "depth_unit": unit,
    }
    edit_info(folder, lambda x: x["features"][CAMERA].update(shape=[64, 72, 1], info=info))
    return folder


EPISODES = "meta/episodes/chunk-000/file-000.parquet"
_V3 = (
    "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
)
_V2 = (
    "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
)


def data_file(folder, number, version="v3.0"):
    return _file(folder, 0, number, version)


def video_file(folder, number, version="v3.0"):
    return _file(folder, 1, number, version)


def _file(folder, which, number, version):
    names = {"chunk_index": 0, "episode_chunk": 0, "file_index": number, "episode_index": number}
    return folder / (_V3 if version == "v3.0" else _V2)[which].format(video_key=CAMERA, **names)


def _arrow(x, pa):
    if not isinstance(x, np.ndarray):
        return pa.array(x)
    array = pa.array(x.ravel())
    for size in reversed(x.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def edit_info(folder, change):
    """`change` edits what meta/info.json holds, in place."""
    info = json.loads((folder / "meta/info.json").read_text())
    change(info)
    (folder / "meta/info.json").write_text(json.dumps(info))


def edit_table(path, change):
    """`change` gives a new arrow table for the old."""
    import pyarrow.parquet as pq

    pq.write_table(change(pq.read_table(path, partitioning=None)), path)


# Batches to write


def filmed_runs(lengths, channels_first=False):
    """Runs that time out, whose frames and actions have the rows' numbers."""
    numbers, ends = np.array(row_numbers(lengths)), np.cumsum(lengths)
    axes = (0, 3, 1, 2) if channels_first else (0, 1, 2, 3)
    frames, finals = (frames_of(x).transpose(axes) for x in (numbers, numbers[ends - 1] + 1))
    step_types = np.full(len(numbers), MID)
    step_types[ends - lengths], step_types[ends - 1] = FIRST, TIMEOUT
    camera = spaces.Box(0, 255, frames.shape[1:], np.uint8)
    return gb.TrajectoryBatch.from_arrays(
        env_spec=gb.EnvSpec(spaces.Dict(top=camera), spaces.Box(0, np.inf, (2,))),
        observations={"top": frames},
        last_observations={"top": finals},
        actions=np.float32([numbers] * 2).T,
        rewards=numbers / 2,
        step_types=step_types.astype(gb.StepType),
        lengths=lengths,
    )


def noisy_runs(lengths, shape=(*SIZE, 3), high=256):
    """Runs whose frames no lossy codec would keep."""
    batch, rng = filmed_runs(lengths), np.random.default_rng(0)
    frames, finals = (
        rng.integers(high, size=(n, *shape), dtype=np.uint8) for n in (sum(lengths), len(lengths))
    )
    seen = spaces.Dict(top=spaces.Box(0, 255, shape, np.uint8))
    spec = gb.EnvSpec(seen, batch.env_spec.action_space)
    return batch.evolve(
        env_spec=spec, observations={"top": frames}, last_observations={"top": finals}
    )


def rich_runs():
    """Three runs of 2, 1 and 2 steps, with every ending, and nests, text and awkward names."""
    plain = runs([[1, 2, 3], [4, 5], [6, 7, 8]], [TERMINAL, TIMEOUT, MID])
    arm = spaces.Tuple([spaces.Box(0, 9, (2, 3)), spaces.Discrete(9)])
    members = {"a/b": spaces.Box(0, 9, (1,), np.float64), "a_b": spaces.Text(9), "arm": arm}

    def seen(x):
        grid = x[:, None, None] * np.ones((2, 3), np.float32)
        words = np.array(["w" * int(size) for size in x])
        return {"a/b": x[:, None].astype(float), "a_b": words, "arm": (grid, x.astype(np.int64))}

    steps = np.arange(5)
    return plain.evolve(
        env_spec=gb.EnvSpec(spaces.Dict(members), spaces.Discrete(2), 7),
        observations=seen(plain.observations),
        last_observations=seen(plain.last_observations),
        env_infos={
            "task": np.array(["{go}", "stop", "{go}", "é", "é"]),
            "index": steps + 50,
            "action_mask": np.eye(5, 2, dtype=bool),
            "deep": {"axes": steps.reshape(5, 1, 1, 1, 1, 1, 1).astype(np.int16), "none": {}},
        },
        agent_infos={"value": np.float16(steps / 4)},
        episode_infos={"goal": np.eye(3), "task": np.array(["a", "b", "c"])},
    )
