"""The options of `read`, compression, and what is recorded about a data set's origin."""

import ast
import json
import pickle
import re
import shlex
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.cli.inputs import _OPTIONS
from garage_batches.cli.terminal import with_flags
from garage_batches.core.messages import Message, Option
from tests.builders import two_episodes
from tests.formats.files import d4rl, seen


class Screens(gymnasium.Env):
    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        {key: spaces.Box(0, 255, (64, 64, 3), np.uint8) for key in ("top", "side")}
    )

    def __init__(self, hook=None):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        frame = np.zeros((64, 64, 3), np.uint8)
        frame[5, 7] = 200, 100, 50
        return {"top": frame, "side": frame.copy()}, 0.0, False, False, {}


@pytest.fixture
def screens(monkeypatch):
    pytest.importorskip("zstandard")
    pytest.importorskip("simplejpeg")
    for name, kwargs in (("Screens-v0", {}), ("Hooked-v0", {"hook": print})):
        spec = gymnasium.envs.registration.EnvSpec(
            name, f"{__name__}:Screens", max_episode_steps=10, kwargs=kwargs
        )
        monkeypatch.setitem(gymnasium.registry, name, spec)


@pytest.fixture
def table(tmp_path):
    x = np.arange(4.0)
    np.savez(tmp_path / "t.npz", x=x, y=-x, push=x + 5, over=[0, 1, 0, 1])


@pytest.mark.parametrize(
    "columns",
    [
        "observations=x,y,actions=push,rewards=,dones=over",
        "observations=x,y --columns actions=push,rewards= --columns dones=over",
        '{"observations":["x","y"],"actions":"push","rewards":null,"dones":"over"}',
    ],
)
def test_columns_in_each_spelling(run, table, columns):
    assert run(f"convert t.npz out --columns {columns} --unknown-ending timeout")[0] == 0
    batch = gb.load("out")
    assert batch.observations.tolist() == [[0, 0], [1, -1], [2, -2], [3, -3]]
    assert batch.actions.tolist() == [5, 6, 7, 8]
    assert batch.step_types.tolist() == [gb.StepType.FIRST, gb.StepType.TIMEOUT] * 2


def test_an_unknown_table_names_the_flag(run, table):
    status, _, err = run("info t.npz")
    assert (status, "--columns '{" in err, "columns=" in err) == (1, True, False)


def test_a_dropped_row_names_the_flag_that_keeps_it(run, tmp_path):
    d4rl(tmp_path / "a.npz", [0, 1, 10, 11], timeouts=[1, 3])
    assert "--missing-final repeat" in run("check a.npz --missing-final drop")[1]
    assert run("convert a.npz out")[0] == 0
    assert seen(gb.load("out")) == [[0, 1, 1], [10, 11, 11]]


def test_options_in_messages_become_flags_that_a_shell_takes():
    columns = Option("columns", {"actions": "it's", "rewards": None})
    error = gb.StorageError(Message("Pass ", columns, " or ", Option("split", "a b"), "."))
    assert str(error) == """Pass columns={"actions": "it's", "rewards": None} or split='a b'."""
    message = with_flags(pickle.loads(pickle.dumps(error)))
    _, flag, columns, *rest = shlex.split(message[:-1])
    assert (flag, json.loads(columns)) == ("--columns", {"actions": "it's", "rewards": None})
    assert rest == ["or", "--split", "a b"]
    assert with_flags("a split='x' is missing") == "a split='x' is missing"


def test_no_message_spells_an_option_by_itself():
    names = "|".join([*_OPTIONS, "on_invalid", "compression"])
    spelled, found = re.compile(rf"(^|[ (])({names})=(['\"{{]|N\b)"), []
    for path in Path(gb.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = (x.value for x in nodes if isinstance(x, ast.Constant) and x not in docstrings)
        found += [(path.name, x) for x in texts if isinstance(x, str) and spelled.search(x)]
    assert found == []


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("out --split val", "--split is for"),
        ("out --columns actions", "KEY=VALUE"),
        ("out --columns {actions}", "not JSON"),
        ("out --columns action=a", "--columns has the key 'action'"),
        ('out --columns {"actions":1}', "--columns['actions'] must be"),
        ("out --columns actions=a --columns actions=b", "other keys"),
        ("out --compression gzip", "--compression must be"),
        ("out --compression jpeg", "--compression is 'jpeg'"),
        ("out --compression top=zstd", "--compression names 'top'"),
        ("out.parquet --compression zstd", "--compression is for"),
        ("out --to lerobot", "--fps"),
        ("out --fps nan", "--fps"),
    ],
)
def test_a_wrong_option_is_named_as_a_flag(run, tmp_path, rest, words):
    gb.save(two_episodes(), "two")
    status, _, err = run(f"convert two {rest}")
    assert (status, err.count("\n"), words in err) == (2, 1, True), err
    assert [path.name for path in tmp_path.iterdir()] == ["two"]


def test_compression_by_name_and_by_key_and_as_it_was(run, screens):
    assert run("collect Screens-v0 --episodes 2 --out a --compression zstd")[::2] == (0, "")
    assert run("convert a same")[::2] == run("convert a raw --compression none")[::2] == (0, "")
    assert gb.read("same") == gb.read("raw")
    same = json.loads(run("info same --json")[1])["bytes_by_field"]
    assert same["observations['top']"] < 2000
    assert run("convert raw again")[::2] == (0, "")
    assert run("convert a b --compression top=jpeg,side=zstd")[::2] == (0, "")
    raw, packed = gb.load("raw").observations, gb.load("b").observations
    assert (packed["side"] == raw["side"]).all() and raw["top"][3, 5, 7].tolist() == [200, 100, 50]
    assert 0 < np.abs(packed["top"] - raw["top"].astype(int)).max() < 50
    sizes = [json.loads(run(f"info {name} --json")[1])["bytes_by_field"] for name in ("raw", "a")]
    assert 0 < sizes[0]["observations['top']"] - 20 * 64 * 64 * 3 < 300
    assert sizes[1]["observations['top']"] < 2000
    assert "246 kB  observations['top']\n" in run("info raw")[1]


def test_frames_that_will_grow_many_times_are_warned_of(run, screens):
    pytest.importorskip("h5py")
    run("collect Screens-v0 --episodes 2 --out a --compression zstd")
    status, _, err = run("convert a raw --to minari")
    assert (status, "about 492 kB" in err, "--compression zstd" in err) == (0, True, True)


def test_compression_that_does_nothing_says_so(run):
    gb.save(two_episodes(), "two")
    assert "no effect" in run("convert two out --compression zstd")[2]


@pytest.mark.parametrize("out", ["a", "a.hdf5", "a.parquet", "a --to minari", "a --to lerobot"])
def test_the_environment_and_seed_are_recorded_and_carried(run, out):
    for module in ("h5py", "pyarrow", "av") if out != "a" else ():
        pytest.importorskip(module)
    line = f"collect CartPole-v1 --episodes 3 --seed 4 --max-episode-length 9 --fps 50 --out {out}"
    assert run(line)[0] == run(f"convert {out.split()[0]} copy")[0] == 0
    metadata = gb.Dataset("copy").metadata
    assert (metadata["env_id"], metadata["seed"], metadata["fps"]) == ("CartPole-v1", 4, 50)
    assert metadata["episode_seeds"] in ([4], [4, None, None])
    spec = gymnasium.envs.registration.EnvSpec.from_json(json.dumps(metadata["env_spec"]))
    assert gymnasium.make(spec).spec.max_episode_steps == 9


def test_minari_recovers_the_environment_and_its_first_observation(run):
    minari = pytest.importorskip("minari")
    assert run("collect Pendulum-v1 --episodes 2 --seed 4 --max-episode-length 3 --out a")[0] == 0
    assert run("convert a b-v0 --to minari")[0] == 0
    copy = minari.MinariDataset("b-v0/data")
    (stored,) = copy.storage.get_episode_metadata([0])
    first, _ = copy.recover_environment().reset(seed=int(stored["seed"]))
    assert first.tolist() == copy[0].observations[0].tolist()


def test_a_spec_that_is_not_json_is_left_out_with_a_warning(run, screens):
    status, _, err = run("collect Hooked-v0 --episodes 1 --out a")
    assert (status, "spec is not recorded" in err) == (0, True)
    assert gb.Dataset("a").metadata == {"env_id": "Hooked-v0"}


def test_info_cuts_metadata_short_and_defuses_it_but_json_has_it_whole(run):
    metadata = {"note\n\x1b[2J": "\x9b\u202e" + "x" * 5000} | {str(i): i for i in range(30)}
    gb.save(two_episodes(), "two", metadata=metadata)
    out = run("info two")[1]
    assert all(line.isprintable() and len(line) <= 120 for line in out.splitlines())
    assert "and 11 more" in out
    assert json.loads(run("info two --json")[1])["metadata"] == metadata


def test_check_notes_a_kept_last_row_once_and_does_not_call_it_terminated(run, tmp_path):
    d4rl(tmp_path / "a.npz", [0, 1, 10, 11], timeouts=[1, 3])
    assert run("convert a.npz out --missing-final repeat")[0] == 0
    for source in ("a.npz --missing-final repeat", "out"):
        (finding,) = json.loads(run(f"check {source} --json")[1])["findings"]
        assert (finding["severity"], finding["count"]) == ("note", 2)
        assert "of a terminated episode" not in finding["message"]
