import subprocess
import sys

import gymnasium
import numpy as np
import pytest

import garage_batches as gb
from tests.formats.files import d4rl, seen

POLICIES = """
calls = 0

def left(observation):
    return 0

def failing(observation):
    global calls
    calls += 1
    if calls > 7:
        raise ERROR
    return 0
"""


@pytest.fixture
def policies(tmp_path):
    (tmp_path / "my_policies.py").write_text(POLICIES)
    yield
    sys.modules.pop("my_policies", None)


@pytest.mark.parametrize(
    ("out", "format", "module"),
    [
        ("out", "dataset", "numpy"),
        ("out.hdf5", "d4rl", "h5py"),
        ("new/out.parquet", "parquet", "pyarrow"),
        ("out --to minari", "minari", "h5py"),
    ],
)
def test_convert_says_what_it_wrote_and_dropped(run, tmp_path, out, format, module):
    pytest.importorskip(module)
    d4rl(tmp_path / "a.npz", [0, 1, 10, 11], timeouts=[1, 3])
    status, said, err = run(f"convert a.npz {out} --missing-final drop")
    assert status == 0
    assert said.endswith(f"wrote 2 episodes and 2 steps as {format}\n")
    assert err.count("\n") == err.count("dropped") == 1
    assert seen(gb.read(out.split()[0], format=format)) == [[0, 1], [10, 11]]


def test_convert_stops_at_invalid_data_unless_told_to_skip(run, tmp_path):
    d4rl(tmp_path / "a.npz", [0, 10], [1, 11], timeouts=[0, 1], rewards=[1, np.nan])
    status, _, err = run("convert a.npz out")
    assert (status, (tmp_path / "out").exists()) == (1, False)
    assert "--on-invalid skip" in err
    assert run("convert a.npz out --on-invalid skip")[0] == 0
    assert seen(gb.load("out")) == [[0, 1]]


def test_nothing_is_overwritten(run, tmp_path):
    before = d4rl(tmp_path / "a.npz", [0], [1], [0]).read_bytes()
    assert run("convert a.npz a.npz --to d4rl")[0] == 2
    assert run("collect CartPole-v1 --episodes 1 --out a.npz --to d4rl")[0] == 2
    assert (tmp_path / "a.npz").read_bytes() == before


def test_collect_records_what_the_environment_does(run, policies):
    assert (
        run("collect CartPole-v1 --episodes 3 --out a --policy my_policies:left --seed 5")[0] == 0
    )
    env, expected = gymnasium.make("CartPole-v1"), []
    for seed in (5, None, None):
        episode, ended = [env.reset(seed=seed)[0].tolist()], False
        while not ended:
            observation, _, ended, _, _ = env.step(0)
            episode.append(observation.tolist())
        expected.append(episode)
    assert seen(gb.load("a")) == expected


def test_a_seed_repeats_random_actions_in_any_format(run):
    pytest.importorskip("pyarrow")
    for out, seed in (("a", 1), ("b.parquet", 1), ("c", 2)):
        assert run(f"collect FrozenLake-v1 --episodes 4 --out {out} --seed {seed}")[0] == 0
    assert gb.read("a") == gb.read("b.parquet") != gb.read("c")


@pytest.mark.parametrize(
    ("error", "status"), [(RuntimeError("no\nmore"), 1), (KeyboardInterrupt(), 130)]
)
@pytest.mark.parametrize("out", ["a", "a.parquet"])
def test_finished_episodes_outlive_a_failure(run, policies, tmp_path, error, status, out):
    pytest.importorskip("pyarrow")
    (tmp_path / "my_policies.py").write_text(f"{POLICIES}\nERROR = {error!r}")
    line = f"collect CartPole-v1 --episodes 9 --out {out} --policy my_policies:failing"
    result = run(f"{line} --max-episode-length 3")
    assert (result[0], result[2].count("\n")) == (status, 1)
    assert gb.read(out).lengths.tolist() == [3, 3]


@pytest.mark.parametrize(
    "rest",
    [
        "Absent-v0 --episodes 1",
        "CartPole-v1 --episodes 0",
        "CartPole-v1 --episodes 1 --policy absent:act",
        "CartPole-v1 --episodes 1 --policy my_policies:calls",
    ],
)
def test_a_wrong_call_makes_nothing(run, policies, tmp_path, rest):
    status, _, err = run(f"collect --out a {rest}")
    assert (status, err.count("\n"), (tmp_path / "a").exists()) == (2, 1, False)


@pytest.mark.parametrize("format", ["d4rl", "minari"])
def test_a_refused_write_is_one_line_and_no_crash(tmp_path, format):
    pytest.importorskip("h5py", "3.16")  # the HDF5 in 3.10 crashes on exit, after the message
    resource = pytest.importorskip("resource")
    d4rl(tmp_path / "a.npz", range(50_000), range(1, 50_001), timeouts=range(999, 50_000, 1000))
    done = subprocess.run(
        [sys.executable, "-m", "garage_batches", "convert", "a.npz", "out", "--to", format],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000)),
    )
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert done.stderr.endswith("out: File too large.\n")
    assert [path.name for path in tmp_path.iterdir()] == ["a.npz"]


def test_a_format_that_cannot_hold_the_spaces_fails_at_once(run, tmp_path):
    status, _, err = run("collect Blackjack-v1 --episodes 999999999 --out a.hdf5")
    assert (status, list(tmp_path.iterdir())) == (1, [])
    assert "not a Tuple" in err


@pytest.mark.parametrize(
    "line",
    [
        "convert a.npz memory:/bucket/run",
        "collect CartPole-v1 --episodes 1 --out memory:/bucket/run",
        "info a.npz --plot memory:/bucket/a.png",
    ],
)
def test_a_url_that_has_lost_a_slash_is_no_local_path(run, tmp_path, line):
    d4rl(tmp_path / "a.npz", [0], [1], [0])
    status, _, err = run(line)
    assert (status, "lost a slash" in err) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["a.npz"]


KILLED = """
import os, sys
from garage_batches import cli, DatasetWriter
DatasetWriter._accept = DatasetWriter._append = lambda *_: os._exit(9)
cli.main(sys.argv[1:])
"""


def test_an_empty_folder_is_filled_in_place_even_after_a_killed_run(run, tmp_path):
    d4rl(tmp_path / "a.npz", [0], [1], [0])
    (out := tmp_path / "out").mkdir(0o700)
    before = out.stat()
    assert subprocess.run([sys.executable, "-c", KILLED, "convert", "a.npz", "out"]).returncode == 9
    assert list(tmp_path.rglob(".garage_batches-*"))
    assert run("convert a.npz out")[0] == 0
    assert not list(tmp_path.rglob(".garage_batches-*"))
    assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    assert seen(gb.load(out)) == [[0, 1]]
