"""Folders that lerobot's own writer makes, against what went in and what its loader gives."""

import json

import numpy as np
import pytest

import garage_batches as gb
from tests.formats.lerobot_files import frames_of, numbers_in, row_numbers
from tests.lerobot import reference

SEEN, ACTED = [-1, 0], list(range(-1, 15))
SIZE, AXES = (64, 96), ["height", "width", "channels"]
ACTION = {"action": {"dtype": "float32", "shape": (2,), "names": ["x", "y"]}}
STATE = {"observation.state": {"dtype": "float32", "shape": (2,), "names": None}}


def assert_same_windows(folder, every=1):
    """At every anchor, in order: each observation, the actions, their masks, and the task."""
    with gb.Dataset(folder) as dataset:
        offsets = {"observations": SEEN, "actions": ACTED, "episode_infos": [0]}
        sampler = gb.WindowSampler(dataset, offsets=offsets, padding="repeat")
        keys = list(dataset.env_spec.observation_space)
        wanted = {f"observation.{key}": SEEN for key in keys} | {"action": ACTED}
        theirs = reference.load(folder, wanted, dataset.metadata["fps"], "pyav")
        assert len(sampler) == len(theirs)
        edges = np.cumsum(dataset.lengths)[:, None] + np.arange(-16, 2)
        for row in np.union1d(range(0, len(theirs), every), edges % len(theirs)).tolist():
            ours, item = sampler[row], theirs[row]
            np.testing.assert_array_equal(ours.actions[0], item["action"])
            np.testing.assert_array_equal(~ours.valids["actions"][0], item["action_is_pad"])
            assert ours.episode_infos["task"][0, 0] == item["task"]
            for key in keys:
                name, x = f"observation.{key}", ours.observations[key][0]
                expected = reference.as_bytes(item[name]) if x.dtype == np.uint8 else item[name]
                np.testing.assert_array_equal(x, expected)
                is_pad = item[f"{name}_is_pad"]
                np.testing.assert_array_equal(~ours.valids["observations"][0], is_pad)


def record(folder, features, values, lengths=(3, 2)):
    """`values(number)` gives a row's features but the action, which holds the row's number."""
    episodes = [
        [
            values(n) | {"action": np.float32([n, -n]), "task": f"task {episode}"}
            for n in row_numbers({episode: length})
        ]
        for episode, length in enumerate(lengths)
    ]
    return reference.record(folder, features | ACTION, episodes, 30)


def copy_of(folder):
    with gb.Dataset(folder) as source:
        gb.write(source, copy := folder.with_name("copy"), format="lerobot")
        assert gb.read(copy) == source[:]
    return copy


def test_videos_images_and_arrays(tmp_path):
    features = {
        "observation.images.top": {"dtype": "video", "shape": (*SIZE, 3), "names": AXES},
        "observation.images.wrist": {"dtype": "image", "shape": (*SIZE, 3), "names": AXES},
        "observation.grid": {"dtype": "float32", "shape": (2, 3), "names": None},
        "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
        "note": {"dtype": "string", "shape": (1,), "names": None},
    }

    def values(n):
        arrays = np.float32(n + np.eye(2, 3)), np.float32([n / 2])
        return dict(
            zip(features, (*frames_of([n, n + 1000], SIZE), *arrays, f"row {n}"), strict=True)
        )

    batch = gb.read(folder := record(tmp_path / "set", features, values, [19, 2, 7]))
    numbers = np.array(row_numbers([19, 2, 7]))
    assert numbers_in(batch.observations["images.top"]) == numbers.tolist()
    np.testing.assert_array_equal(
        batch.observations["images.wrist"], frames_of(numbers + 1000, SIZE)
    )
    np.testing.assert_array_equal(batch.observations["grid"], numbers[:, None, None] + np.eye(2, 3))
    np.testing.assert_array_equal(batch.rewards, numbers / 2)
    assert batch.env_infos["note"].tolist() == [f"row {n}" for n in numbers]
    assert batch.unknown == {"endings", "final_observations"}
    assert_same_windows(folder)


@pytest.mark.parametrize("name", ["derived-v30-video", "derived-v30-image"])
def test_windows_of_real_sets(real_data, name):
    assert_same_windows(real_data / "lerobot" / name, every=11)


@pytest.mark.parametrize("kind", ["video", "image"])
@pytest.mark.parametrize(
    ("unit", "dtype", "scale"), [("mm", np.uint16, 1), ("m", np.float32, 1e-3)]
)
def test_depths(tmp_path, kind, unit, dtype, scale):
    name, info = "observation.images.depth", {"is_depth_map": True}
    features = {name: {"dtype": kind, "shape": (*SIZE, 1), "names": AXES, "info": info}}
    ramp = np.arange(SIZE[0] * SIZE[1]).reshape(*SIZE, 1) // 8

    def values(n):
        return {name: ((1000 + 5 * n + ramp) * scale).astype(dtype)}

    # With a video of several short episodes, lerobot's own loader misses a frame.
    depths = gb.read(folder := record(tmp_path / "set", features, values, [9])).observations[
        "images.depth"
    ]
    given = np.stack([values(n)[name] for n in row_numbers([9])])
    assert (depths.dtype, depths.shape) == (dtype, given.shape)
    # A code is under 2 mm wide at these depths.
    np.testing.assert_allclose(depths, given, 0, 1.0 * scale * (kind == "video"))
    theirs, copy = (reference.load(x, depth_output_unit=unit) for x in (folder, copy_of(folder)))
    # lerobot works in float32, so it may round a millimetre the other way.
    np.testing.assert_allclose(depths, reference.column(theirs, name), 1e-5, unit == "mm")
    np.testing.assert_array_equal(reference.column(copy, name), reference.column(theirs, name))
    np.testing.assert_allclose(copy.meta.stats[name]["mean"], theirs.meta.stats[name]["mean"], 0.02)


def test_language_columns(tmp_path):
    from lerobot.annotations.steerable_pipeline.reader import iter_episodes
    from lerobot.annotations.steerable_pipeline.staging import EpisodeStaging
    from lerobot.annotations.steerable_pipeline.writer import LanguageColumnsWriter
    from lerobot.datasets.dataset_tools import delete_episodes
    from lerobot.datasets.language import language_feature_info

    folder = record(tmp_path / "set", STATE, lambda n: {"observation.state": np.float32([n, n])})
    plan = {"role": "assistant", "content": "Lift it.", "style": "subtask", "timestamp": 0.0}
    say = {"type": "function", "function": {"name": "say", "arguments": {"text": "Done."}}}
    speech = {"role": "assistant", "content": None, "style": None, "tool_calls": [say]}
    staged = EpisodeStaging(tmp_path / "staged", 1)
    staged.write("plan", [plan])
    staged.write("interjections", [speech | {"timestamp": 0.0}])
    LanguageColumnsWriter().write_all(list(iter_episodes(folder)), tmp_path / "staged", folder)
    info = json.loads((folder / "meta/info.json").read_text())
    info["features"] |= language_feature_info()
    (folder / "meta/info.json").write_text(json.dumps(info))

    expected = {
        "language_persistent": [[]] * 3 + [[plan | {"camera": None, "tool_calls": None}]] * 2,
        "language_events": [[]] * 3 + [[speech | {"camera": None}], []],
    }
    infos, copy = gb.read(folder).env_infos, reference.load(copy_of(folder))
    delete_episodes(copy, [0], tmp_path / "less")
    for name, rows in expected.items():
        assert list(map(json.loads, infos[name])) == rows
        assert [copy[row][name] for row in range(5)] == rows
        assert list(map(json.loads, gb.read(tmp_path / "less").env_infos[name])) == rows[3:]
