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
    """`times` are in units of 1 / rate. By default there are B-frames, and few key frames."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    muxing = {"movflags": options.pop("movflags")} if "movflags" in options else {}
    with av.open(str(path), "w", options=muxing) as container:
        stream = container.add_stream(codec, Fraction(rate), {"g": "8", "threads": "1"} | options)
        stream.codec_context.height, stream.codec_context.width = size
        for i, pixels in enumerate(frames_of(numbers, size)):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = i if times is None else times[i]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def png(pixels):
    from PIL import Image

    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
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
