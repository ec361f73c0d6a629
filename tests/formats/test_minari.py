import json
import shutil
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from tests.builders import MID, TERMINAL, TIMEOUT, two_episodes
from tests.formats.files import SCALAR_BOX, endings, flags, minari_set, read_warned, seen

STORAGES = ["hdf5", "arrow", "parquet"]


@pytest.fixture
def minari(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    for module in ("h5py", "pyarrow", "PIL"):
        pytest.importorskip(module)
    return pytest.importorskip("minari")


def record(minari, folder, storage, space, observations, steps, infos=None, **options):
    """Have Minari store one timed-out episode twice."""
    episode = minari.data_collector.EpisodeBuffer(
        observations=observations,
        actions=np.arange(steps) % 3 - 1,
        rewards=np.arange(steps, dtype=float),
        terminations=flags(steps),
        truncations=flags(steps, steps - 1),
        infos=infos,
    )
    store = minari.dataset.minari_storage.MinariStorage.new(
        folder, space, spaces.Discrete(3, start=-1), data_format=storage, **options
    )
    store.update_episodes([episode, episode])
    return store


@pytest.mark.parametrize("storage", STORAGES)
def test_nested_spaces_and_infos_from_minari_itself(minari, tmp_path, storage):
    pair = spaces.Tuple([spaces.MultiDiscrete([2, 9]), spaces.Text(4), spaces.MultiBinary(2)])
    space = spaces.Dict(grid=spaces.Box(0, 99, (2, 2)), pair=pair)
    grid, words = np.arange(12, dtype=np.float32).reshape(3, 2, 2), ["a", "bc", "def"]
    members = (np.array([[0, 8], [1, 2], [1, 3]]), words, np.ones((3, 2), np.int8))
    infos = {"x": np.arange(3), "deep": {"pose": grid}}
    record(minari, tmp_path, storage, space, {"grid": grid, "pair": members}, 2, infos)
    batch = gb.read(tmp_path)
    assert batch.env_spec == gb.EnvSpec(space, spaces.Discrete(3, start=-1))
    assert endings(batch) == [TIMEOUT, TIMEOUT]
    run = batch[1]
    assert (run.actions.tolist(), run.rewards.tolist()) == ([-1, 0], [0, 1])
    assert run.observations["grid"].tolist() == grid[:2].tolist()
    assert run.observations["pair"][1].tolist() == ["a", "bc"]
    assert run.last_observations["pair"][0].tolist() == [[1, 3]]
    assert run.env_infos["x"].tolist() == [1, 2]
    assert run.episode_infos_by_episode["x"].tolist() == [0]
    assert run.env_infos["deep"]["pose"].tolist() == grid[1:].tolist()


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("kind", ["noise", "equally long", "exact"])
@pytest.mark.parametrize("shape", [(32, 40), (32, 40, 3)])
def test_images_are_what_minari_decodes(minari, tmp_path, storage, kind, shape):
    frames = np.random.default_rng(0).integers(0, 256, (3, *shape), np.uint8)
    frames = frames[[0, 0, 0]] if kind == "equally long" else frames
    space = spaces.Box(0, 255, shape, np.uint8)
    store = record(minari, tmp_path, storage, space, frames, 2, jpeg_encoding=kind != "exact")
    (expected,) = store.get_episodes([0])
    assert seen(gb.read(tmp_path))[0] == expected["observations"].tolist()


@pytest.mark.parametrize("storage", ["arrow", "parquet"])
def test_an_episode_of_several_record_batches_stays_whole(minari, tmp_path, storage):
    counts = np.arange(40_001, dtype=np.float32)[:, None]
    record(minari, tmp_path, storage, spaces.Box(0, np.inf, (1,)), counts, 40_000)
    assert seen(gb.read(tmp_path)) == [counts.tolist()] * 2


@pytest.mark.parametrize("storage", ["arrow", "parquet"])
def test_a_cut_or_missing_part_is_named(minari, tmp_path, storage):
    record(minari, tmp_path, storage, spaces.Discrete(2), np.zeros(3, int), 2)
    part = tmp_path / "1" / f"part-0.{storage}"
    part.write_bytes(part.read_bytes()[:-1])
    with pytest.raises(gb.StorageError, match=f"1/part-0.{storage} cannot be read"):
        gb.read(tmp_path)
    part.unlink()
    for words in (f"1/part-0.{storage} is missing", "claims 2 episodes, but there are 1"):
        with pytest.raises(gb.StorageError, match=f"{words}.*on_invalid='skip'"):
            gb.read(tmp_path)
        batch, warned = read_warned(tmp_path, on_invalid="skip")
        assert len(batch) == 1 and words in warned
        shutil.rmtree(part.parent, ignore_errors=True)


def test_a_discrete_space_keeps_its_dtype(tmp_path):
    space = json.dumps({"type": "Discrete", "n": 2, "start": 0, "dtype": "int8"})
    batch = gb.read(minari_set(tmp_path, {"actions": np.int8([0, 1, 0])}, action_space=space))
    assert batch.env_spec.action_space.dtype == batch.actions.dtype == np.int8
    gb.write(batch, tmp_path / "copy", format="minari")
    assert gb.read(tmp_path / "copy") == batch
    # Minari stores every Discrete as int64, which is no edit.
    file = tmp_path / "copy/data/metadata.json"
    stored_again = {"action_space": space.replace("int8", "int64")}
    file.write_text(json.dumps(json.loads(file.read_text()) | stored_again))
    assert gb.read(tmp_path / "copy") == batch


def test_minari_loads_what_is_written(minari, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 32, 32), np.uint8)
    words = np.array(list("abcdefghi"))
    space = spaces.Dict(
        image=spaces.Box(0, 255, (32, 32), np.uint8), t=spaces.Tuple([spaces.Text(1)])
    )
    batch = two_episodes(env_infos={"x": np.arange(1, 8)}, episode_infos={"x": [-1, -2]}).evolve(
        env_spec=gb.EnvSpec(space, spaces.Discrete(2)),
        observations={"image": pixels[:7], "t": (words[:7],)},
        last_observations={"image": pixels[7:], "t": (words[7:],)},
    )
    gb.write(batch, tmp_path / "lab/two-v1", format="minari")
    loaded = minari.load_dataset("lab/two-v1")
    assert "lab/two-v1" in minari.list_local_datasets()
    assert (loaded.total_steps, loaded.spec.version, loaded.observation_space) == (7, 1, space)
    first, second = loaded.iterate_episodes()
    assert (first.observations["image"] == pixels[[0, 1, 2, 3, 7]]).all()
    assert second.observations["t"] == (list("efgi"),)
    assert first.terminations.tolist() == [False, False, False, True]
    assert second.truncations.tolist() == [False, False, True]
    assert second.infos["x"].tolist() == [-2, 5, 6, 7]
    assert gb.read("lab/two-v1") == batch.to_trajectories()


def test_any_path_into_the_set_reads_it_in_numerical_order(tmp_path):
    minari_set(tmp_path, *({"rewards": [i, 0, 0]} for i in range(12)))
    for inside in ("", "data", "data/metadata.json", "data/main_data.hdf5"):
        assert gb.read(tmp_path / inside).total_rewards.tolist() == list(range(12))


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("observations", np.float32([0, 1, 2]), "4 expected, 3 found"),
        ("truncations", flags(2), "3 expected, 2 found"),
        ("actions", np.zeros((3, 2), int), "Each action has shape"),
        ("actions", [0, 2, 0], "outside its space"),
    ],
)
def test_a_bad_episode_is_refused_by_name_or_skipped(tmp_path, key, value, words):
    minari_set(tmp_path, {}, {key: value})
    with pytest.raises(gb.BatchError, match=f"{words}.* At episode 1 ") as caught:
        gb.read(tmp_path)
    assert caught.value.field == key
    batch, warned = read_warned(tmp_path, on_invalid="skip")
    assert seen(batch) == [[0, 1, 2, 3]]
    assert words in warned
    assert "episode 1 " in warned


def test_an_episode_is_classed_by_its_last_row(tmp_path):
    minari_set(tmp_path, {"terminations": flags(3, 0)}, {"truncations": flags(3, 2)})
    batch, warned = read_warned(tmp_path)
    assert endings(batch) == [MID, TERMINAL]
    assert "At episode 0 step 0" in warned
    assert batch.env_infos["terminations"][:3].tolist() == [True, False, False]


def test_infos_that_come_and_go_are_marked(tmp_path):
    minari_set(tmp_path, {}, {"infos/x": [1, 2, 3]}, {"infos/x": np.ones((3, 2))})
    batch, warned = read_warned(tmp_path)
    assert batch.env_infos["x"].tolist() == [0, 0, 0, 1, 2, 3, 0, 0, 0]
    assert batch.env_infos["_x"].tolist() == [False] * 3 + [True] * 3 + [False] * 3
    assert "infos['x'] changes its shape or type, and is left out there. At episode 2" in warned


def test_missing_spaces_are_inferred_and_the_entry_point_is_not_imported(tmp_path):
    env_spec = json.dumps({"id": "A-v0", "entry_point": "this:Env", "max_episode_steps": 9})
    actions = json.dumps({"type": "Discrete", "n": 5})
    minari_set(tmp_path, {}, env_spec=env_spec, observation_space=None, action_space=actions)
    spec = gb.read(tmp_path).env_spec
    assert spec == gb.EnvSpec(spaces.Box(-np.inf, np.inf, ()), spaces.Discrete(5), 9)
    assert "this" not in sys.modules


def test_early_sets_keep_their_metadata_in_the_hdf5_file(tmp_path, h5py):
    expected = gb.read(minari_set(tmp_path, {"rewards": np.ones((3, 1))}))
    with h5py.File(tmp_path / "data/main_data.hdf5", "a") as file:
        file.attrs.update(json.loads((tmp_path / "data/metadata.json").read_text()))
    (tmp_path / "data/metadata.json").unlink()
    assert gb.read(tmp_path) == expected


@pytest.mark.parametrize(
    "change",
    [
        {"total_episodes": 2**50},
        {"total_episodes": None},
        {"data_format": "../../other"},
        {"action_space": '{"type": "Graph"}'},
        {"action_space": '{"type": "Discrete", "n": 300, "dtype": "int8"}'},
        {"action_space": '{"type": "MultiBinary", "n": 99999999999}'},
        {"action_space": json.dumps(SCALAR_BOX | {"shape": [9999999999]})},
        {"action_space": '{"type": "Tuple", "subspaces": [' * 99 + "]}" * 99},
        {"action_space": "[" * 100_000},
    ],
)
def test_bad_metadata_is_named(tmp_path, change):
    with pytest.raises(gb.StorageError, match=r"metadata\.json"):
        gb.read(minari_set(tmp_path, {}, **change))


@pytest.mark.parametrize("infos", [False, True])
def test_torchrl_loads_what_is_written(minari, tmp_path, monkeypatch, infos):
    datasets = pytest.importorskip("torchrl.data.datasets")
    # TorchRL 0.15 ends by storing zeros of the right shapes, even for Minari's own data sets.
    tensordict = pytest.importorskip("tensordict").TensorDict
    monkeypatch.setattr(tensordict, "memmap_like", tensordict.memmap)
    env = gymnasium.make("CartPole-v1")
    batch = gb.Collector(env, lambda _: 0, seed=0).episodes(3)
    if infos:
        numbers = np.arange(batch.num_steps)
        batch = batch.evolve(
            env_infos={"x": numbers}, agent_infos={"y": numbers}, episode_infos={"z": np.arange(3)}
        )
    gb.write(batch, tmp_path / "lab/pole-v0", format="minari")
    steps = datasets.MinariExperienceReplay(
        "lab/pole-v0", 4, root=tmp_path / "torchrl", download=False, load_from_local_minari=True
    )[:]
    assert np.array_equal(steps["observation"], batch.observations)
    assert np.array_equal(steps["next", "observation"], batch.next_observations)
    assert np.array_equal(steps["next", "terminated"][:, 0], batch.terminals)
    if infos:
        assert np.array_equal(steps["next", "info", "x"], numbers)
    assert gb.read("lab/pole-v0") == batch.to_trajectories()


@pytest.mark.parametrize("shape", [(), (2, 3), (44,), (49,), (50, 44, 51)])
def test_info_shapes_that_early_minari_wrote_as_bytes(minari, tmp_path, shape):
    pa = pytest.importorskip("pyarrow")
    x = np.arange(3 * np.prod(shape, dtype=int)).reshape(3, *shape)
    record(minari, tmp_path, "arrow", spaces.Discrete(2), np.zeros(3, int), 2, {"x": x})
    for part in tmp_path.glob("*/part-0.arrow"):
        table = pa.ipc.open_file(part.read_bytes()).read_all()
        values = table["infos"].combine_chunks().field("x")
        field = pa.field("x", values.type, metadata={"shape": bytes(shape)})
        infos = pa.StructArray.from_arrays([values], fields=[field])
        table = table.drop_columns(["infos"]).append_column("infos", infos)
        with pa.ipc.new_file(part, table.schema) as writer:
            writer.write_table(table)
    assert np.array_equal(gb.read(tmp_path)[0].env_infos["x"], x[1:])
