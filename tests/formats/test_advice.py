"""The advice in each refusal, followed as it is written, gives the right reading.

Unless a test says otherwise, the data is that of `test_home_made`.
"""

import collections
import gzip
import json
import os
import pickle
import re
import shutil
import subprocess
import tarfile
import warnings
import zipfile
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.cli import main
from garage_batches.core.messages import spell
from tests.formats import builders
from tests.formats.files import d4rl, d4rl_keys, flags, read_warned, save_keys, seen
from tests.formats.lerobot_files import CAMERA, edit_info, lerobot_set, row_numbers
from tests.formats.test_home_made import (
    ACTIONS,
    SEEN,
    STATES,
    TRAJECTORY,
    assert_whole,
    assert_without_finals,
    episodes,
    flat,
    time_steps,
)

STEPS = flat(new_obs=np.float32([1, 2, 3, 11, 12]), terminateds=flags(5, 4), truncateds=flags(5, 2))
STEPS = {key: np.asarray(x) for key, x in STEPS.items()}


@pytest.fixture
def pandas():
    return pytest.importorskip("pandas")


def refusal(source, **options):
    with pytest.raises((gb.StorageError, TypeError)) as caught:
        gb.read(source, **options)
    return str(caught.value)


def options_in(message):
    """Each argument that a message gives a value, in order."""
    found = []
    spell(message, lambda option: found.append(option) or "")
    return [{option.name: option.value} for option in found if option.value is not None]


def run(message, code, **names):
    """The value of code that a message quotes."""
    assert code in message
    return eval(code, {"json": json, "numpy": np, **names})


# Options


@pytest.mark.parametrize(("kind", "values"), [("starts", [0, 3]), ("lengths", [3, 2])])
def test_row_numbers_are_not_suggested_as_ids_when_the_actions_are_not_found(kind, values):
    data = flat(actions=None, u=ACTIONS, marks=values)
    assert options_in(refusal(data))[0] == {"columns": {"actions": "NAME", kind: "marks"}}
    assert_without_finals(gb.read(data, columns={"actions": "u", kind: "marks"}))
    assert f'name it as "{kind}"' in refusal(data, columns={"actions": "u", "episode": "marks"})


def test_rewards_under_another_name_are_not_first_offered_as_zeros():
    data = episodes(rewards=None, r=lambda s: s[:-1] + 1)
    with pytest.raises(gb.UnknownError) as caught:
        _ = gb.read(data).rewards
    assert options_in(str(caught.value))[0] == {"columns": {"rewards": "NAME"}}
    assert_whole(gb.read(data, columns={"rewards": "r"}))


@pytest.mark.parametrize(
    ("starts", "code"),
    [([0, 3], "numpy.diff(starts, append=5)"), ([0, 4], "numpy.diff(starts, append=7) - 1")],
)
def test_starts_that_may_count_either_observations_or_actions(starts, code):
    data = flat(obs=np.concatenate(STATES))
    lengths = run(refusal(data | {"episode_starts": starts}), code, starts=starts)
    assert_whole(gb.read(data | {"episode_lengths": lengths}, max_episode_length=3))


@pytest.mark.parametrize("options", [{}, {"format": "episodes"}])
def test_folders_of_single_arrays(tmp_path, options):
    for name, episode in zip(("ep_9", "ep_10"), episodes(), strict=True):
        (tmp_path / name).mkdir()
        for key, x in episode.items():
            np.save(tmp_path / name / key, x)
    (tmp_path / "notes.txt").write_text("two episodes")

    def advised(path):
        message = refusal(path, **options)
        return run(message, re.search(r"ass (.*[]}])", message)[1], Path=Path, path=path)

    assert_whole(gb.read(advised(tmp_path)))
    assert seen(gb.read([advised(tmp_path / "ep_10")])) == SEEN[1:]


def test_runs_with_another_time_limit_are_appended_under_the_folders_spec(tmp_path):
    gb.save(gb.read(episodes()), tmp_path)
    batch = gb.read(episodes(), max_episode_length=3)
    with pytest.raises(gb.BatchError) as caught:
        gb.DatasetWriter(tmp_path, batch.env_spec)
    spec = run(str(caught.value), "Dataset(path).env_spec", Dataset=gb.Dataset, path=tmp_path)
    with gb.DatasetWriter(tmp_path, spec) as writer:
        code = "batch.evolve(env_spec=writer.env_spec)"
        writer.append(run(str(caught.value), code, batch=batch, writer=writer))
    assert_whole(gb.Dataset(tmp_path)[2:])


def test_ambiguous_names_get_a_whole_columns_argument():
    data = STEPS | {"state": -STEPS["obs"]}
    (option,) = options_in(refusal(data))
    assert_whole(gb.read(data, **option))


@pytest.mark.parametrize(("name", "values"), [("first", [0, 3]), ("n", [3, 2]), ("stop", [3, 5])])
def test_row_numbers_of_any_name_are_pointed_out(name, values):
    data = flat(**{name: values})
    divided, _ = options_in(refusal(data))
    assert_without_finals(gb.read(data, **divided))


def test_the_advice_for_one_episode_keeps_the_callers_columns():
    data = flat(obs=None, x=np.arange(5.0))
    _, as_one = options_in(refusal(data, columns={"observations": "x"}))
    assert gb.read(data, **as_one).observations_list[0].tolist() == [0, 1, 2, 3, 4]


def test_a_file_with_terminals_and_no_rewards_is_offered_both_of_its_readings():
    data = {"observations": np.concatenate(STATES), "terminals": flags(7, 3, 6)}
    data["actions"] = data["observations"] + 0.5
    _, as_ogbench, as_d4rl = options_in(refusal(data))
    assert seen(gb.read(data, **as_ogbench)) == SEEN
    assert gb.read(data, **as_d4rl).lengths.tolist() == [4, 3]


def test_an_episode_with_an_early_flag_is_split_or_kept_whole(tmp_path):
    for name in ("part_0.npz", "part_1.npz"):
        np.savez(tmp_path / name, **STEPS)
    as_several, _ = options_in(refusal(tmp_path))
    assert seen(gb.read(tmp_path, **as_several)) == SEEN * 2
    data = episodes(terminated=None, truncated=None, done=lambda s: s[1:] % 10 > 0)
    _, as_one = options_in(refusal(data))
    assert_whole(batch := gb.read(data, **as_one), ["UNKNOWN"] * 2)
    assert batch.env_infos["done"].all()


def test_an_early_success_flag_does_not_cost_the_time_outs():
    data = episodes(terminated=lambda s: s[1:] % 10 > 0, truncated=lambda s: s[1:] == s[-1])
    _, as_one = options_in(refusal(data))
    assert_whole(gb.read(data, **as_one), ["TIMED_OUT"] * 2)


def test_files_with_the_action_taken_from_each_row_are_read_as_such(tmp_path):
    for number, s in enumerate(STATES):
        keys = {"observation": s[:-1], "action": s[:-1] + 0.5, "reward": s[:-1] + 1}
        np.savez(tmp_path / f"{number}.npz", discount=np.ones(len(s) - 1), **keys)
    format, pairing = options_in(refusal(tmp_path))
    assert_without_finals(gb.read(tmp_path, **format, **pairing))


def test_time_steps_with_no_padding_are_offered_both_pairings():
    late = time_steps(action=[9, 0.5, 1.5, 2.5, 9, 10.5, 11.5])
    after, before = options_in(refusal(late))
    assert_whole(gb.read(late, **after))
    assert_whole(gb.read(time_steps(action=TRAJECTORY["action"]), **before))


def test_step_types_of_another_meaning_are_read_as_a_table():
    data = flat(step_type=[7, 7, 8, 7, 8], episode=[0, 0, 0, 1, 1])
    (option,) = options_in(refusal(data))
    assert_without_finals(gb.read(data, **option))


def test_time_steps_of_mixed_environments_are_read_once_they_are_apart():
    mixed = {key: x[[0, 4, 1, 5, 2, 6, 3]] for key, x in TRAJECTORY.items()}
    assert "put the rows of each together" in refusal(mixed)
    assert_whole(gb.read({key: x[[0, 2, 4, 6, 1, 3, 5]] for key, x in mixed.items()}))


def test_a_folder_of_files_is_offered_each_of_its_readings(tmp_path, pandas):
    pytest.importorskip("pyarrow")
    for name, rows in (("a", slice(3)), ("b", slice(3, 5))):
        pandas.DataFrame(STEPS)[rows].to_parquet(tmp_path / f"{name}.parquet")
    message = refusal(tmp_path)
    assert_whole(gb.read(tmp_path, **options_in(message)[0]))
    assert_whole(gb.read(run(message, "pandas.read_parquet(path)", pandas=pandas, path=tmp_path)))
    assert "pass one of them: ['a.parquet', " in message
    assert seen(gb.read(tmp_path / "a.parquet")) == SEEN[:1]


def test_invalid_episodes_and_absent_ones_are_skipped(tmp_path):
    data = episodes(rewards=lambda s: s[:-1] + (np.nan if 3 in s else 1))
    assert seen(read_warned(data, **options_in(refusal(data))[0])[0]) == SEEN[1:]
    data = flat(episode_starts=flags(5, 0, 3), episode_returns=[6, 23, 0])
    assert_without_finals(read_warned(data, **options_in(refusal(data))[0])[0])


def test_a_blank_in_columns_is_filled_from_the_listing(tmp_path):
    for number, s in enumerate(STATES):
        save_keys(tmp_path / f"episode_{number}.hdf5", joints=s, action=s[:-1] + 0.5)
    assert """'joints']. Name the observations with columns={"observations": ...}""" in refusal(
        tmp_path
    )
    assert seen(gb.read(tmp_path, columns={"observations": "joints"})) == SEEN


def test_a_column_of_objects_is_replaced_by_another(tmp_path):
    keys = d4rl_keys([0, 1], terminals=[1], x=[5.0, 6]) | {"observations": [{}, {}]}
    path = save_keys(tmp_path / "a.npz", **keys)
    assert 'columns={"observations": ...} can name' in refusal(path)
    batch, _ = read_warned(path, columns={"observations": "x"})
    assert batch.observations.tolist() == [5, 6]


def test_text_and_an_empty_set_need_a_spec():
    spec = gb.EnvSpec(spaces.Text(3), spaces.Box(0, 20, ()))
    data = STEPS | {"obs": np.array(list("abcxy")), "new_obs": np.array(list("bcdyz"))}
    assert "text needs an env_spec" in refusal(data)
    assert seen(gb.read(data, env_spec=spec)) == [list("abcd"), list("xyz")]
    assert "Pass env_spec" in refusal([])
    assert len(gb.read([], env_spec=spec)) == 0


def test_an_unknown_split_lists_the_others(tmp_path):
    assert "Pass one of ['train', 'val'] as split" in refusal(builders.rlds(tmp_path), split="test")
    assert gb.read(tmp_path, split="val").lengths.tolist() == [2]


def test_a_d3rlpy_dump_with_nothing_to_count_rows_by_is_read_as_a_table():
    data = {"observations": STEPS["obs"], "actions": ACTIONS, "episode_terminals": flags(5, 2, 4)}
    columns = {"rewards": None, "terminals": None}
    (option,) = options_in(refusal(data, columns=columns))
    assert gb.read(data, columns=columns, **option).lengths.tolist() == [3, 2]


@pytest.mark.parametrize(
    ("data", "lengths"),
    [
        (flat(episode=[0, 0, 1, 0, 0], dones=flags(5, 4)), [2, 1, 2]),
        (flat(next_obs=np.float32([5, 6, 7, 8, 9])), [1] * 5),
    ],
)
def test_doubtful_boundaries_are_settled(data, lengths):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert "boundaries" in gb.read(data).unknown
    batch = gb.read(data, **options_in(str(caught[0].message))[0])
    assert (batch.lengths.tolist(), "boundaries" in batch.unknown) == (lengths, False)


def test_a_copy_that_cannot_be_joined_is_made_again_from_the_original(tmp_path):
    data = d4rl_keys([0, 1, 2, 3], [1, 2, 3, 4], [1], [3])
    gb.save(gb.read(data), tmp_path)
    assert "Open the original file with that argument" in refusal(tmp_path, ends="timeouts")
    gb.save(gb.read(data, ends="timeouts"), tmp_path)
    assert seen(gb.read(tmp_path)) == [[0, 1, 2, 3, 4]]


def test_transitions_that_span_steps_are_loaded(tmp_path):
    steps = gb.TransitionSampler(gb.read(STEPS), n_steps=2, gamma=0.5)[np.arange(2)]
    gb.save(steps, tmp_path)
    assert "Open it with load()" in refusal(tmp_path)
    assert gb.load(tmp_path).rewards.tolist() == [2, 3.5]


def test_time_outs_that_the_observations_go_on_from_are_passed_over(tmp_path, capsys):
    path = d4rl(tmp_path / "a.npz", range(6), range(1, 7), [5], [1, 3])
    main(["check", str(path)])
    assert "read the file with --ends terminals" in capsys.readouterr().out
    assert seen(gb.read(path, ends="terminals")) == [list(range(7))]


def test_a_lerobot_set_with_other_names_or_uneven_rows_is_read_by_name(tmp_path):
    pa = pytest.importorskip("pyarrow")

    def rows(_, n):
        uneven = pa.array([[0.0] * (x % 2) for x in n])
        return {"action": None, "push": np.float32(n), "observation.contacts": uneven}

    lerobot_set(tmp_path, camera=None, rows=rows)
    assert """Pass columns={"actions": ...}""" in refusal(tmp_path) and "'push'" in refusal(
        tmp_path
    )
    columns = {"actions": "push"}
    (option,) = options_in(refusal(tmp_path, columns=columns))
    batch, _ = read_warned(tmp_path, columns=columns, **option)
    assert batch.actions.ravel().tolist() == row_numbers([5, 3, 4])


def test_what_a_format_cannot_hold_is_written_as_advised(tmp_path):
    for module in ("h5py", "pyarrow", "av"):
        pytest.importorskip(module)
    batch = gb.read(episodes(obs=lambda s: {"x": s}))
    with pytest.raises(gb.StorageError, match="Write 'minari' or 'parquet' instead"):
        gb.write(batch, tmp_path / "a", format="d4rl")
    with pytest.raises(gb.StorageError, match=r"Leave out the suffix, or use write\("):
        gb.save(batch, tmp_path / "a.parquet")
    with pytest.raises(
        (gb.StorageError, ValueError), match=r'in the metadata, such as {"fps": 30}'
    ):
        gb.write(batch, tmp_path / "a", format="lerobot")
    for format in ("minari", "parquet", "lerobot"):
        gb.write(batch, tmp_path / format, format=format, metadata={"fps": 30})
        assert gb.read(tmp_path / format) == batch


# Files that another library must load


def test_a_table_with_a_row_for_each_episode(pandas):
    frame = pandas.DataFrame(episodes())
    assert_whole(gb.read(run(refusal(frame), "frame.to_dict('records')", frame=frame)))


def test_arrays_with_an_axis_of_episodes():
    data = {key: np.stack([x, x]) for key, x in episodes()[0].items()}
    code = "[dict(zip(data, x)) for x in zip(*data.values())]"
    assert seen(gb.read(run(refusal(data), code, data=data))) == SEEN[:1] * 2


def test_another_huggingface_data_set(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_list(episodes()).save_to_disk(tmp_path / "episodes")
    datasets.Dataset.from_dict(STEPS).save_to_disk(tmp_path / "steps")
    assert "datasets.load_from_disk" in refusal(tmp_path / "steps")
    assert_whole(gb.read(datasets.load_from_disk(tmp_path / "episodes")))
    assert_whole(gb.read(datasets.load_from_disk(tmp_path / "steps").to_dict()))


@pytest.mark.parametrize(("separator", "argument"), [(",", ""), ("\t", ", sep='\\t'")])
def test_csv(tmp_path, pandas, separator, argument):
    pandas.DataFrame(STEPS).to_csv(path := tmp_path / "a.csv", sep=separator, index=False)
    code = f"pandas.read_csv(path{argument})"
    assert_whole(gb.read(run(refusal(path), code, pandas=pandas, path=path)))


def test_cells_with_printed_arrays(pandas):
    frame = pandas.DataFrame(flat(obs=[str(np.array([x, -x])) for x in STEPS["obs"]], t=range(5)))
    code = "[numpy.float32(cell.strip('[]').replace(',', ' ').split()) for cell in frame[name]]"
    frame["obs"] = run(refusal(frame), code, frame=frame, name="obs")
    assert gb.read(frame).observations.tolist() == [[x, -x] for x in STEPS["obs"]]


def test_json_and_a_list_of_steps(tmp_path, pandas):
    (path := tmp_path / "a.json").write_text(pandas.DataFrame(STEPS).to_json(orient="records"))
    steps = json.loads(path.read_text())
    for message in (refusal(path), refusal(steps)):
        assert_whole(gb.read(run(message, "pandas.DataFrame(steps)", pandas=pandas, steps=steps)))


@pytest.mark.parametrize("data", [STEPS, episodes()])
def test_a_pickle(tmp_path, data):
    (path := tmp_path / "a.pkl").write_bytes(pickle.dumps(data))
    assert "load it yourself, and pass the dict of arrays or the list of episodes" in refusal(path)
    assert_whole(gb.read(pickle.loads(path.read_bytes())))


def test_a_single_array(tmp_path):
    np.save(path := tmp_path / "obs.npy", STEPS["obs"])
    assert_whole(gb.read(STEPS | {"obs": run(refusal(path), "numpy.load(path)", path=path)}))


@pytest.mark.parametrize("suffix", ["zip", "tar", "gz"])
def test_an_archive(tmp_path, suffix):
    inner, path = save_keys(tmp_path / "a.npz", **STEPS), tmp_path / f"b.{suffix}"
    (out := tmp_path / "out").mkdir()
    if suffix == "gz":
        path.write_bytes(gzip.compress(inner.read_bytes()))
        (out / "a.npz").write_bytes(gzip.decompress(path.read_bytes()))
    else:
        with (zipfile.ZipFile if suffix == "zip" else tarfile.open)(path, "w") as archive:
            (archive.write if suffix == "zip" else archive.add)(inner, "a.npz")
        shutil.unpack_archive(path, out)
    assert "Unpack it first" in refusal(path)
    assert_whole(gb.read(out / "a.npz"))


def test_objects_and_paths_in_place_of_dicts(tmp_path):
    objects = [SimpleNamespace(**keys) for keys in episodes()]
    assert_whole(gb.read(run(refusal(objects), "map(vars, episodes)", episodes=objects)))
    paths = [save_keys(tmp_path / f"{i}.npz", **keys) for i, keys in enumerate(episodes())]
    assert_whole(gb.read(run(refusal(paths), "map(numpy.load, paths)", paths=paths)))


def test_a_zarr_store_that_is_no_replay_buffer(tmp_path):
    zarr = pytest.importorskip("zarr")
    root = zarr.open_group(path := tmp_path / "a.zarr", mode="w")
    for name, x in STEPS.items():
        root.create_array(name, data=x)
    code = "dict(zarr.open_group(path).arrays())"
    assert_whole(gb.read(run(refusal(path), code, zarr=zarr, path=path)))


def test_a_shard_of_rlds_leads_to_its_folder(tmp_path):
    shard = next(builders.rlds(tmp_path).glob("*.tfrecord*"))
    assert f"Pass its folder, {tmp_path}." in refusal(shard)


def test_dreamer_v3s_chunks(tmp_path):
    keys = time_steps(action=[0.5, 1.5, 2.5, 0, 10.5, 11.5, 0], discount=None, step_type=None)
    np.savez(tmp_path / "20240101T000000F1-a-b-7.npz", is_first=flags(7, 0, 4), **keys)
    assert "its actions but for the last and its rewards but for the first" in refusal(tmp_path)
    seen, acted, paid = (np.split(x, [4]) for x in keys.values())
    triples = zip(seen, acted, paid, strict=True)
    batch = gb.read({"obs": s, "action": a[:-1], "reward": r[1:]} for s, a, r in triples)
    assert_whole(batch, ["UNKNOWN"] * 2)


def test_an_old_lerobot_set(tmp_path, pandas):
    pytest.importorskip("pyarrow")
    edit_info(
        lerobot_set(tmp_path, "v2.0", camera=None), lambda x: x.update(codebase_version="v1.6")
    )
    frame = run(
        refusal(tmp_path), "pandas.read_parquet(f'{path}/data')", pandas=pandas, path=tmp_path
    )
    batch = gb.read(frame, columns={"observations": "observation.state"})
    assert batch.lengths.tolist() == [5, 3, 4]
    assert batch.observations[:, 0].tolist() == row_numbers([5, 3, 4])


def test_a_missing_camera_is_read_once_its_videos_are_where_the_warning_says(tmp_path):
    pytest.importorskip("av")
    videos = lerobot_set(tmp_path, lengths=[2]) / "videos"
    videos.rename(tmp_path / "elsewhere")
    assert f"{tmp_path}/videos/{CAMERA}/chunk-*/file-*.mp4" in read_warned(tmp_path)[1]
    (tmp_path / "elsewhere").rename(videos)
    assert "images" in str(gb.read(tmp_path).env_spec.observation_space)


def test_an_id_on_the_hub_is_given_its_url():
    assert "hf://datasets/lerobot/pusht" in refusal("lerobot/pusht")
    assert "hf://" not in refusal("data/steps.npz")


def test_info_fails_if_it_could_read_no_episode(tmp_path, capsys):
    for number, keys in enumerate(episodes(rewards=lambda s: np.zeros(9))):
        np.savez(tmp_path / f"{number}.npz", **keys)
    assert main(["info", str(tmp_path)]) == 1
    assert "wrong number of rows" in capsys.readouterr().err
    np.savez(tmp_path / "1.npz", **episodes()[1])
    assert main(["info", str(tmp_path)]) == 0


@pytest.fixture
def rollout(torch):
    """What TorchRL makes of 40 steps of CartPole, with the lengths of its episodes."""
    env = pytest.importorskip("torchrl.envs").GymWrapper(gymnasium.make("CartPole-v1"))
    env.set_seed(0)
    torch.manual_seed(0)
    steps = env.rollout(40, break_when_any_done=False)
    ends = np.union1d(steps["next", "done"].ravel().nonzero().ravel() + 1, [40])
    assert len(ends) > 1
    return steps, np.diff(ends, prepend=0).tolist()


def test_torchrls_memory_maps(tmp_path, rollout):
    import tensordict
    from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer

    steps, lengths = rollout
    steps.memmap(tmp_path / "rollout")
    buffer = TensorDictReplayBuffer(storage=LazyMemmapStorage(64))
    buffer.extend(steps)
    buffer.dumps(tmp_path / "buffer")
    calls = {
        "rollout": "(path)",
        "buffer": "(f'{path}/storage')[:40]",
        "buffer/storage": "(path)[:40]",
    }
    for name, call in calls.items():
        code, path = f"tensordict.TensorDict.load_memmap{call}", tmp_path / name
        batch = gb.read(run(refusal(path), code, tensordict=tensordict, path=path))
        assert batch.lengths.tolist() == lengths
        assert np.array_equal(batch.next_observations, steps["next", "observation"])


@pytest.mark.filterwarnings("ignore::garage_batches.DataWarning")
def test_a_torchrl_rollout_of_several_environments(rollout, torch):
    steps, lengths = rollout
    both = torch.stack([steps, steps])
    batch = gb.read(run(refusal(both), "rollout.reshape(-1)", rollout=both))
    assert batch.lengths.tolist() == lengths * 2


RLLIB_STEPS = STEPS | {"eps_id": np.array([7, 7, 7, 4, 4]), "t": np.array([0, 1, 2, 0, 1])}
PLAIN_JSON = "pandas.concat(pandas.DataFrame(json.loads(line)) for line in open(path))"


def test_rllibs_plain_json_is_not_called_pickled(tmp_path, pandas):
    parts = (
        {k: x[rows].tolist() for k, x in RLLIB_STEPS.items()} for rows in (slice(2), slice(2, 5))
    )
    lines = [json.dumps({"type": "SampleBatch"} | part) for part in parts]
    (path := tmp_path / "output.json").write_text("\n".join(lines))
    assert "pickle" not in refusal(path) and "output.json: It is RLlib's" in refusal(tmp_path)
    assert_whole(gb.read(run(refusal(path), PLAIN_JSON, pandas=pandas, path=path)))


@pytest.mark.slow
@pytest.mark.parametrize("packed", [[], ["obs", "new_obs"]])
def test_what_rllibs_own_writer_wrote(tmp_path, pandas, packed):
    for module in ("tree", "lz4"):
        pytest.importorskip(module)
    offline = pytest.importorskip("ray.rllib.offline")
    from ray.rllib.policy.sample_batch import SampleBatch, concat_samples

    writer = offline.JsonWriter(str(tmp_path), compress_columns=packed)
    for rows in (slice(2), slice(2, 5)):
        writer.write(SampleBatch({key: x[rows] for key, x in RLLIB_STEPS.items()}))
    writer.cur_file.close()
    (path,) = map(str, tmp_path.iterdir())
    code = "concat_samples(list(JsonReader(path).read_all_files()))" if packed else PLAIN_JSON
    names = {"JsonReader": offline.JsonReader, "concat_samples": concat_samples, "pandas": pandas}
    assert_whole(gb.read(run(refusal(path), code, path=path, **names)))


@pytest.mark.slow
def test_one_agent_of_rllibs_json_for_several(tmp_path):
    for module in ("tree", "lz4"):
        pytest.importorskip(module)
    offline = pytest.importorskip("ray.rllib.offline")
    from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch, concat_samples

    writer = offline.JsonWriter(str(tmp_path))
    for rows in ([0, 1], [2, 3, 4]):
        both = {key: x[rows * 2] for key, x in RLLIB_STEPS.items()}
        both["agent_index"] = np.repeat([0, 1], len(rows))
        both["obs"][: len(rows)] = -1
        writer.write(MultiAgentBatch({"shared": SampleBatch(both)}, len(rows)))
    writer.cur_file.close()
    (path,) = map(str, tmp_path.iterdir())
    assert "pass the rows of one agent_index as a dict of arrays" in refusal(path)
    joined = concat_samples([x["shared"] for x in offline.JsonReader(path).read_all_files()])
    assert_whole(gb.read({key: x[joined["agent_index"] == 1] for key, x in joined.items()}))


@pytest.mark.slow
def test_rllibs_packed_parquet(tmp_path, pandas):
    for module in ("tree", "lz4"):
        pytest.importorskip(module)
    compression = pytest.importorskip("ray.rllib.utils.compression")
    packed = {key: list(map(compression.pack, STEPS[key])) for key in ("obs", "new_obs")}
    pandas.DataFrame(RLLIB_STEPS | packed).to_parquet(path := tmp_path / "a.parquet")
    message = refusal(path)
    frame = run(message, "pandas.read_parquet(path)", pandas=pandas, path=path)
    code = "frame.assign(obs=frame.obs.map(unpack), new_obs=frame.new_obs.map(unpack))"
    assert_whole(gb.read(run(message, code, frame=frame, unpack=compression.unpack)))


def test_a_tfrecord_is_called_rlds_only_if_it_is(tmp_path, pandas):
    (path := tmp_path / "steps.tfrecord").write_bytes(builders.record(builders.example(TRAJECTORY)))
    assert "its types are unknown" in refusal(path)
    (tmp_path / "steps.tfrecord.spec").touch()
    assert "TF-Agents" in refusal(tmp_path) and "RLDS" not in refusal(path)
    Trajectory = collections.namedtuple("Trajectory", ["policy_info", *TRAJECTORY])
    steps = [Trajectory((), *row) for row in zip(*TRAJECTORY.values(), strict=True)]
    code = "pandas.DataFrame(steps).drop('policy_info', axis=1)"
    assert_whole(gb.read(run(refusal(path), code, pandas=pandas, steps=steps)))


@pytest.mark.slow
def test_what_tf_agents_own_writer_wrote(tmp_path, pandas):
    tf_agents = pytest.importorskip("tf_agents")
    from tf_agents.utils import example_encoding_dataset

    dtypes = {key: np.int32 if "type" in key else np.float32 for key in TRAJECTORY}
    specs = {key: tf_agents.specs.TensorSpec((), dtype) for key, dtype in dtypes.items()}
    Trajectory, path = tf_agents.trajectories.Trajectory, str(tmp_path / "steps.tfrecord")
    spec = Trajectory(policy_info=(), **specs)
    observer = example_encoding_dataset.TFRecordObserver(path, spec, py_mode=True)
    for row in range(7):
        observer(
            Trajectory(policy_info=(), **{k: dtypes[k](x[row]) for k, x in TRAJECTORY.items()})
        )
    observer.close()
    message = refusal(path)
    code = message[message.index("list(tf_agents") : message.index(", and pass")]
    steps = run(message, code, tf_agents=tf_agents, path=path)
    code = "pandas.DataFrame(steps).drop('policy_info', axis=1)"
    assert_whole(gb.read(run(message, code, pandas=pandas, steps=steps)))


@pytest.mark.parametrize("table", ["frames.lance", "pusht.lance", "data/frames.lance"])
def test_lerobot_on_lance(tmp_path, table):
    lance, parquet = pytest.importorskip("lance"), pytest.importorskip("pyarrow.parquet")
    frames = parquet.read_table(lerobot_set(tmp_path, camera=None) / "data")
    shutil.rmtree(tmp_path / "data")
    frames = frames.rename_columns([name.replace(".", "_") for name in frames.column_names])
    lance.write_dataset(frames, tmp_path / table)
    (tmp_path / table.replace(".", "_videos.")).mkdir()
    assert "LeRobot on Lance" in (message := refusal(tmp_path))
    shutil.rmtree(tmp_path / "meta")
    assert refusal(tmp_path) == message
    for path, argument in ((tmp_path, f"f'{{path}}/{table}'"), (tmp_path / table, "path")):
        rows = run(refusal(path), f"lance.dataset({argument}).to_table()", lance=lance, path=path)
        batch = gb.read(rows, columns={"observations": "observation_state"})
        assert batch.lengths.tolist() == [5, 3, 4]
        assert batch.observations[:, 0].tolist() == row_numbers([5, 3, 4])


@pytest.mark.parametrize("kind", ["ros1", "SQLITE3", "MCAP"])
def test_ros_bags(tmp_path, kind):
    rosbag1, rosbag2 = (pytest.importorskip(f"rosbags.rosbag{n}") for n in (1, 2))
    if kind == "ros1":
        writer = rosbag1.Writer(path := tmp_path / "a.bag")
    else:
        plugin = rosbag2.StoragePlugin[kind]
        writer = rosbag2.Writer(path := tmp_path / "a", version=9, storage_plugin=plugin)
    typesys, highlevel = (pytest.importorskip(f"rosbags.{x}") for x in ("typesys", "highlevel"))
    types = typesys.get_typestore(
        typesys.Stores.ROS1_NOETIC if kind == "ros1" else typesys.Stores.LATEST
    )
    serialize, name = (
        types.serialize_ros1 if kind == "ros1" else types.serialize_cdr,
        "std_msgs/msg/Float32",
    )
    with writer:  # the states come twice as often as the commands
        for topic, period, values in (
            ("/state", 5, np.arange(7) / 2),
            ("/command", 10, ACTIONS[:3]),
        ):
            connection = writer.add_connection(topic, name, typestore=types)
            for i, x in enumerate(values):
                writer.write(connection, i * period, serialize(types.types[name](x), name))
    assert "ROS bag" in refusal(path) and "sample the topics at one rate" in refusal(path)
    topics = {"/state": [], "/command": []}
    with highlevel.AnyReader([path]) as reader:
        for connection, time, raw in reader.messages():
            if time % 10 == 0:
                topics[connection.topic].append(reader.deserialize(raw, name).data)
    batch = gb.read([{"observations": topics["/state"], "actions": topics["/command"]}])
    assert (seen(batch), batch.actions.tolist()) == (SEEN[:1], [0.5, 1.5, 2.5])


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs git-lfs")
def test_a_clone_without_its_large_files(tmp_path):
    def git(command, folder):
        user = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", *user, *command.split()], cwd=folder, check=True, env=environment)

    environment = os.environ | {"GIT_CONFIG_GLOBAL": str(tmp_path / "config")}
    (source := tmp_path / "source").mkdir()
    save_keys(source / "a.npz", **STEPS)
    for command in ("init", "lfs install --skip-smudge", "lfs track *.npz", "add .", "commit -m a"):
        git(command, source)
    git("clone source copy", tmp_path)
    assert "Fetch the data with git lfs pull." in refusal(tmp_path / "copy/a.npz")
    git("lfs pull", tmp_path / "copy")
    assert_whole(gb.read(tmp_path / "copy/a.npz"))
