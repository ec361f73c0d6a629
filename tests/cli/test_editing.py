"""The edits of `convert`, and its several sources."""

import itertools
import sys
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.cli import main
from garage_batches.datasets import reading, streaming
from garage_batches.files.containers import video
from tests.builders import TERMINAL, runs, two_episodes
from tests.formats.files import d4rl, minari_set
from tests.formats.lerobot_files import TASKS, depth_set, lerobot_set, numbers_in


@pytest.fixture
def small_pieces(monkeypatch):
    """Every set is read a second time, an episode at a time."""
    monkeypatch.setattr(reading, "CHUNK_BYTES", 1)
    monkeypatch.setattr(streaming, "WHOLE_BYTES", 0)


@pytest.fixture
def sources(tmp_path):
    """`a` has episodes that begin at 1 and 101, and `b` at 200, 300 and 400."""
    gb.save(two_episodes(), tmp_path / "a", metadata={"fps": 10, "episode_seeds": [5, 6]})
    seen = [[*range(start, start + 6)] for start in (200, 300, 400)]
    gb.save(runs(seen, [TERMINAL] * 3), tmp_path / "b", metadata={"fps": 20})


@pytest.fixture
def robot(tmp_path):
    pytest.importorskip("av")
    return lerobot_set(tmp_path / "robot")


@pytest.fixture
def decoded(monkeypatch):
    frames, usual = [], video._Decoder.frame
    monkeypatch.setattr(video._Decoder, "frame", lambda *a: frames.append(a[1]) or usual(*a))
    return frames


def with_observations(observations, space):
    batch = two_episodes()
    return batch.evolve(
        env_spec=gb.EnvSpec(space, batch.env_spec.action_space),
        observations={key: np.stack([x] * 7) for key, x in observations.items()},
        last_observations={key: np.stack([x] * 2) for key, x in observations.items()},
    )


@pytest.mark.parametrize(
    ("options", "firsts", "seeds"),
    [
        ("", [1, 101, 200, 300, 400], [5, 6, None, None, None]),
        ("--episodes 1:3,4", [101, 200, 400], [6, None, None]),
        ("--episodes 3: --episodes 1", [101, 300, 400], [6, None, None]),
        ("--drop-episodes :2,3", [200, 400], [None, None]),
        ("--episodes :4 --drop-episodes 2", [1, 101, 300], [5, 6, None]),
    ],
)
def test_episodes_are_numbered_through_all_the_sources(run, sources, options, firsts, seeds):
    status, _, errors = run(f"convert a b out --fps 5 {options}".strip())
    assert status == 0 and errors.count("\n") == errors.count("the speed changes") == 2
    out = gb.Dataset("out")
    assert [episode.observations[0] for episode in out] == firsts
    assert out.metadata == {"fps": 5, "episode_seeds": seeds}


def test_each_source_is_cropped_and_then_resampled(run, sources, small_pieces):
    assert (
        run("convert a b out --drop-episodes 3:5 --crop 1:-1 --resample 10 --actions last")[0] == 0
    )
    out = gb.Dataset("out")
    assert [episode.observations.tolist() for episode in out] == [[2, 3], [102], [201, 203]]
    assert out[:].last_observations.tolist() == [4, 103, 204]
    assert (out.rewards.tolist(), out.metadata["fps"]) == ([1, 1, 1, 2, 1], 10)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("b out", 1, "is 10 in data set 0, but 20 in data set 1"),
        ("out --episodes 2", 2, "--episodes names episode 2, but there are 2"),
        ("out --drop-episodes 0:3", 2, "--drop-episodes names episode 2"),
        ("out --drop-episodes :", 2, "No episode is left"),
        ("out --episodes 1-2", 2, "such as 0:10,15"),
        ("out --episodes 1:1", 2, "such as 0:10,15"),
        ("out --crop 3", 2, "START:STOP"),
        ("out --crop 3:", 2, "none of the 3 steps of episode 1 of a"),
        ("out --resample 5", 2, "--resample and --actions go together"),
        ("out --resample 50 --actions first", 2, "50 steps a second cannot be made from 10"),
        ("out --drop top", 2, "--drop names 'top', but the observations are not a dict"),
        ("out --rename a=", 2, "OLD=NEW"),
        ("out --resize 8x8", 2, "no picture"),
        ("out --resize 0x8", 2, "WIDTHxHEIGHT"),
        ("out --resize 99999x8", 2, "WIDTHxHEIGHT"),
    ],
)
def test_an_edit_that_cannot_work_writes_nothing(run, sources, tmp_path, options, status, message):
    got, out, errors = run(f"convert a {options}")
    assert (got, out, errors.count("\n")) == (status, "", 1)
    assert message in errors
    assert sorted(x.name for x in tmp_path.iterdir()) == ["a", "b"]


def test_a_rate_that_contradicts_the_sources_points_to_resampling(run, sources):
    assert run("convert a same --fps 10")[::2] == (0, "")
    status, _, errors = run("convert a slow --fps 5")
    assert status == 0 and "states 10 steps a second" in errors and "--resample" in errors


@pytest.mark.parametrize(
    ("options", "tasks"),
    [
        (["--task", "Set x=1, y=2."], ["Set x=1, y=2."] * 6),
        (
            ["--task", "1,4:=Go = on."],
            [TASKS[0], "Go = on.", TASKS[0], TASKS[0], *["Go = on."] * 2],
        ),
        (["--task", "A.", "--task", "3=B.", "--episodes", "2:5"], ["A.", "B.", "A."]),
        (["--task", "0=" + "Long. " * 40, "--episodes", ":2"], ["Long. " * 40, TASKS[1]]),
    ],
)
def test_tasks_are_relabelled_by_episode(tmp_path, options, tasks):
    pq = pytest.importorskip("pyarrow.parquet")
    source, out = str(lerobot_set(tmp_path / "a", camera=None)), tmp_path / "out"
    assert main(["convert", source, source, str(out), "--to", "lerobot", *options]) == 0
    listed = pq.read_table(next(out.glob("meta/episodes/*/*")))["tasks"].to_pylist()
    assert listed == [[task] for task in tasks]


def test_a_task_replaces_those_of_the_steps_only_in_every_episode(run, tmp_path):
    pytest.importorskip("pyarrow")
    lerobot_set(tmp_path / "a", camera=None, rows=lambda _, n: {"task_index": n % 2})
    for option, problem in (("0=Go.", "all of them or none"), ("3=Go.", "3, from"), ("1=", "text")):
        status, _, errors = run(f"convert a out --to lerobot --task {option}")
        assert status == 2 and problem in errors
    assert run("convert a out --to lerobot --task Go.")[0] == 0
    assert gb.Dataset("out").episode_infos_by_episode["task"].tolist() == ["Go."] * 3


def test_resampling_needs_the_rate_of_its_source(run):
    gb.save(two_episodes(), "a")
    assert "--fps 30" in run("convert a out --resample 5 --actions first")[2]
    assert run("convert a out --resample 5 --actions first --fps 10")[0] == 0
    assert gb.Dataset("out").metadata == {"fps": 5}


def test_an_invalid_episode_matters_only_if_it_is_written(run, tmp_path):
    d4rl(tmp_path / "a.npz", [0, 1, np.nan, 3, 4, np.nan], terminals=[1, 3, 5])
    status, _, errors = run("convert a.npz out --drop-episodes 1")
    assert (status, "episode 2" in errors, "episode 1" in errors) == (1, True, False)
    assert run("convert a.npz out --drop-episodes 1,2")[0] == 0
    assert gb.Dataset("out").num_steps == 2


def test_cameras_of_other_names_and_sizes_are_joined(run, robot, small_pieces, decoded):
    view = gb.Dataset(robot).rename({"images.top": "images.front"})
    gb.write(view.select(2), "other", format="lerobot")
    names = "images.top=images.base,images.front=images.base"
    line = f"convert robot other out --to lerobot --episodes 1,3 --rename {names} --resize 24x16"
    decoded.clear()
    assert run(line)[::2] == (0, "")
    assert len(decoded) <= 3 + 4 + 2 * 2  # and for each source, a first row and a final frame
    out = gb.Dataset("out")
    assert numbers_in(out.observations["images.base"]) == [100, 101, 102, 200, 201, 202, 203]
    assert out.metadata["features"]["observation.images.base"]["shape"] == [16, 24, 3]


def test_a_dropped_camera_is_never_decoded(run, robot, decoded):
    assert run("convert robot out --to lerobot --drop images.top")[::2] == (0, "")
    assert (list(gb.Dataset("out").observations), decoded) == (["state"], [])
    assert "leaves robot no observation" in run("convert robot x --drop images.top,state")[2]


def test_frames_of_the_right_size_are_copied(run, robot):
    assert run("convert robot out --to lerobot --resize images.top=48x32")[0] == 0
    copied = gb.Dataset("out").metadata["features"]["observation.images.top"]
    assert copied["info"]["video.pix_fmt"] == "yuv420p"


def test_colour_is_filtered_and_depth_is_not(run):
    pytest.importorskip("PIL")
    stripes = np.tile(np.uint8([0, 200]), (16, 16))
    seen = {
        "last": stripes[..., None] // np.uint8([1, 2, 4]),
        "stack": np.broadcast_to(stripes, (2, 3, 16, 32)),
        "depth": np.float32(stripes)[..., None],
        "state": np.float32([1, 2]),
    }
    boxes = {key: spaces.Box(0, 255, x.shape, x.dtype.type) for key, x in seen.items()}
    gb.save(with_observations(seen, spaces.Dict(boxes)), "a")
    assert run("convert a out --resize 16x8")[::2] == (0, "")
    out = {key: x[0] for key, x in gb.load("out").last_observations.items()}
    assert [out[key].shape for key in seen] == [(8, 16, 3), (2, 3, 8, 16), (8, 16, 1), (2,)]
    assert (out["last"][:, 1:-1] == [100, 50, 25]).all()
    assert (out["stack"][..., 1:-1] == 100).all()
    assert (out["depth"] == 200).all()


@pytest.mark.parametrize("kind", ["colour", "depth"])
def test_a_large_set_is_decoded_once(run, tmp_path, robot, small_pieces, decoded, kind):
    if kind == "depth":
        robot = depth_set(tmp_path / "depth", [500] * 12, unit="m")
    dataset = gb.Dataset(robot)
    assert run(f"convert {robot.name} out --compression none")[0] == 0
    assert dataset.num_steps <= len(decoded) <= dataset.num_steps + len(dataset)
    assert gb.load("out") == dataset[:]


def test_images_are_checked_as_they_are_written(run, tmp_path):
    frames = np.zeros((4, 32, 32), np.float32)
    frames[3, 5, 5] = np.nan
    d4rl(tmp_path / "a.npz", range(4), terminals=[1, 3], observations=frames)
    status, _, errors = run("convert a.npz out")
    assert (status, "NaN. At episode 1 step 1" in errors) == (1, True)
    assert run("convert a.npz out --episodes 0")[0] == 0


def test_several_sources_take_the_memory_of_one(run, tmp_path, monkeypatch):
    pytest.importorskip("h5py")
    episode = {"observations": np.zeros(4, np.float32), "infos/wide": np.ones((4, 65536))}
    source, peaks = minari_set(tmp_path, episode), []
    for count in (1, 2, 12):
        tracemalloc.start()
        assert run(f"convert {f'{source} ' * count}{count}.hdf5 --crop 1:")[0] == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + (4 << 20)  # each holds 2 MiB


def test_both_passes_show_their_progress(run, sources, monkeypatch):
    tqdm = pytest.importorskip("tqdm.std")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(tqdm, "time", itertools.count().__next__)  # so that every update is drawn
    lines = run("convert a b out --fps 5 --drop-episodes 0")[2].split("\r")
    for work, done in (("checking", "2/5"), ("checking", "5/5"), ("writing", "4/4")):
        assert any(line.startswith(work) and done in line for line in lines)
