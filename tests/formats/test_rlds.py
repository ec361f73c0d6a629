"""RLDS folders, built from the specifications of TFRecord, tf.train.Example and TFDS."""

import json
import subprocess
import sys
import zlib

import numpy as np
import pytest

import garage_batches as gb
from tests.builders import TERMINAL, TIMEOUT
from tests.formats.builders import encode, frames, record, rlds, stated_endings, tensor
from tests.formats.files import endings, read_warned

SHARD = "toy-train.tfrecord-00001-of-00002"


def test_the_last_row_is_the_final_observation(tmp_path):
    batch = gb.read(rlds(tmp_path))
    assert batch.observations["state"].ravel().tolist() == [0, 1, 2, 10, 11]
    assert np.array_equal(batch.observations["image"], frames([0, 1, 2, 10, 11]))
    assert np.array_equal(batch.last_observations["image"], frames([3, 12]))
    assert batch.last_observations["depth"].tolist() == [[3, 0.1], [12, 0.1]]
    assert batch.actions.ravel().tolist() == [0.5, 1.5, 2.5, 10.5, 11.5]
    assert (batch.rewards.tolist(), endings(batch)) == ([1, 2, 3, 11, 12], [TIMEOUT, TERMINAL])
    infos = {key: x.tolist() for key, x in batch.episode_infos_by_episode.items()}
    assert infos == {"episode_id": [0, -300], "task": ["lift" * 4, "lift" * 3]}
    assert batch.from_reset.all() and not batch.env_infos


def test_without_is_last_every_row_is_a_step(tmp_path):
    batch = gb.read(rlds(tmp_path, {"steps/is_last": (tensor("bool"), lambda s: s < 0)}))
    assert (batch.lengths.tolist(), stated_endings(batch)) == ([4, 3], ["UNKNOWN", "TERMINATED"])
    assert batch.episode_infos_by_episode["last_observation_missing"].all()


def test_only_the_episodes_without_is_last_lack_a_final_observation(tmp_path):
    batch = gb.read(rlds(tmp_path, {"steps/is_last": (tensor("bool"), lambda s: s == 12)}))
    assert batch.lengths.tolist() == [4, 2]
    assert batch.episode_infos_by_episode["last_observation_missing"].tolist() == [True, False]


NO_ACTION = {"steps/action": (tensor("float32", 1), lambda s: 0 * s)}
SPARSE = {"steps/reward": (tensor("float32"), lambda s: np.float32(s == s[-1]))}
ACTS = {"steps/action": (tensor("float32", 1), lambda s: s + 0.5)}


def test_open_x_has_a_step_on_the_last_row(tmp_path):
    batch = gb.read(rlds(tmp_path, ACTS | SPARSE))
    assert (batch.lengths.tolist(), batch.total_rewards.tolist()) == ([4, 3], [1, 1])
    assert batch.actions.ravel().tolist() == [0.5, 1.5, 2.5, 3.5, 10.5, 11.5, 12.5]
    assert (endings(batch), batch.unknown) == ([TIMEOUT, TERMINAL], {"final_observations"})
    assert gb.Dataset(tmp_path)[:] == batch
    chosen = gb.read(tmp_path, columns={"actions": "observation/state", "rewards": None})
    assert chosen.lengths.tolist() == [4, 3]


@pytest.mark.parametrize(
    "changes",
    [
        {"steps/action": (tensor("float32", 1), lambda s: np.float32(s == 12))},
        NO_ACTION | {"steps/reward": (tensor("float32"), lambda s: np.float32(s == 12))},
        {"steps/action": None, "steps/action/grip": (tensor("bool"), lambda s: s == 3)},
    ],
    ids=["an action", "a reward", "a member"],
)
def test_one_value_on_a_last_row_makes_every_last_row_a_step(tmp_path, changes):
    assert gb.read(rlds(tmp_path, changes)).lengths.tolist() == [4, 3]


def test_actions_under_another_name_decide_too(tmp_path):
    rlds(tmp_path, {"steps/action": None, "steps/command": ACTS["steps/action"]})
    assert gb.read(tmp_path, columns={"actions": "command"}).lengths.tolist() == [4, 3]


def test_nan_on_the_last_row_is_padding(tmp_path):
    padded = (tensor("float32", 1), lambda s: np.where(s == s[-1], np.nan, s))
    assert gb.read(rlds(tmp_path, {"steps/action": padded})).lengths.tolist() == [3, 2]


def test_a_set_with_no_rewards_or_flags_but_is_last(tmp_path):
    gone = dict.fromkeys(["steps/reward", "steps/is_first", "steps/is_terminal"])
    batch = gb.read(rlds(tmp_path, gone))
    assert (batch.unknown, stated_endings(batch)) == ({"endings", "rewards"}, ["COMPLETE"] * 2)
    assert endings(gb.read(tmp_path, max_episode_length=3)) == [TIMEOUT, TERMINAL]


def test_a_terminal_flag_before_the_last_row_is_an_info(tmp_path):
    changes = {"steps/is_terminal": (tensor("bool"), lambda s: s >= 11)}
    batch, warned = read_warned(rlds(tmp_path, changes))
    assert batch.env_infos["is_terminal"].tolist() == [False] * 4 + [True]
    assert endings(batch) == [TIMEOUT, TERMINAL] and "episode 1 step 1" in warned


def test_split(tmp_path):
    assert gb.read(rlds(tmp_path), split="val").lengths.tolist() == [2]
    with pytest.raises(gb.StorageError, match=r"no split 'test'.*\['train', 'val'\]"):
        gb.read(tmp_path, split="test")


def test_the_only_version_and_the_only_split_need_no_naming(tmp_path):
    (tmp_path / "1.0.0").mkdir()
    rlds(tmp_path / "1.0.0", splits=["test"])
    assert len(gb.read(tmp_path)) == 2


def test_an_instruction_that_changes_in_any_episode_is_a_step_info(tmp_path):
    changes = {
        "steps/language_instruction": None,
        "steps/observation/natural_language_instruction": (
            tensor("string"),
            lambda s: [b"drop" if x == 11 else "hé".encode() for x in s[:, 0]],
        ),
        "steps/observation/caption": ({"text": {}}, lambda s: [b"a cube"] * len(s)),
    }
    batch = gb.read(rlds(tmp_path, changes))
    assert batch.env_infos["task"].tolist() == ["hé"] * 4 + ["drop"]
    assert batch.env_infos["observation"]["caption"][0] == "a cube"
    assert "task" not in batch.episode_infos_by_episode


def test_each_encoding_of_a_tensor_or_an_image(tmp_path):
    big = np.int64([-(2**63), 2**63 - 1, 300])
    depth = np.float32([[[0.1], [2e9]]])
    changes = {
        "steps/action": None,
        "steps/action/big": (tensor("int64", 3), lambda s: np.tile(big, len(s))),
        "steps/action/raw": (
            tensor("int16", 2, encoding="bytes"),
            lambda s: [b"\1\0\0\1"] * len(s),
        ),
        "steps/observation/depth": (
            tensor("float32", -1, -1, 1, kind="image"),
            lambda s: [encode(depth.view(np.uint8))] * len(s),
        ),
    }
    batch = gb.read(rlds(tmp_path, changes))
    assert np.array_equal(batch.actions["big"][-1], big)
    assert batch.actions["raw"][-1].tolist() == [1, 256]
    assert np.array_equal(batch.observations["depth"][-1], depth)


@pytest.mark.parametrize("node", [tensor("float32", -1), {"video": {}}, tensor("bfloat16")])
def test_a_feature_that_cannot_be_a_column_is_left_out(tmp_path, node):
    batch, warned = read_warned(rlds(tmp_path, {"steps/points": (node, lambda s: s)}))
    assert batch.num_steps == 5 and "steps/points" in warned


def test_an_observation_that_cannot_be_decoded_is_refused(tmp_path):
    rlds(tmp_path, {"steps/observation/video": ({"video": {}}, lambda s: s)})
    for columns in (None, {"observations": "observation"}):
        with pytest.raises(gb.StorageError, match=r"observation/video.*columns=.*on_invalid"):
            gb.read(tmp_path, columns=columns)
    assert gb.read(tmp_path, columns={"observations": "observation/state"}).num_steps == 5
    batch, warned = read_warned(tmp_path, on_invalid="skip")
    assert set(batch.observations) == {"depth", "image", "state"} and "video" in warned


def test_a_reward_that_cannot_be_decoded_is_not_zero(tmp_path):
    rlds(tmp_path, {"steps/reward": (tensor("bfloat16"), lambda s: s)})
    with pytest.raises(gb.StorageError, match="steps/reward"):
        gb.Dataset(tmp_path)
    assert read_warned(tmp_path, on_invalid="skip")[0].unknown == {"rewards"}


def test_an_action_that_cannot_be_decoded_is_named(tmp_path):
    with pytest.raises(gb.StorageError, match="steps/action has no fixed shape"):
        gb.read(rlds(tmp_path, {"steps/action": (tensor("float32", -1), lambda s: s)}))


@pytest.mark.parametrize("listed", [True, False])
def test_absent_shards_are_refused_or_skipped(tmp_path, listed):
    (rlds(tmp_path) / SHARD).unlink()
    if not listed:
        info = {"name": "toy", "splits": [{"name": "train"}]}
        (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    with pytest.raises(gb.StorageError, match=r"2 files, but there are 1.*on_invalid='skip'"):
        gb.read(tmp_path)
    assert read_warned(tmp_path, on_invalid="skip")[0].lengths.tolist() == [3]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.replace(b"lift", b"loft", 1), "does not match its checksum"),
        (lambda data: b"\1" + data[1:], "header that does not match"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: record(data[12:-9]), "not a tf.train.Example"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_damaged_shard_is_named(tmp_path, damage, message):
    shard = rlds(tmp_path) / SHARD
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(gb.StorageError, match=f"{SHARD}.*{message}"):
        gb.read(tmp_path)


@pytest.mark.parametrize(
    "pair",
    [
        (tensor("float32", 1, encoding="zlib"), lambda s: [zlib.compress(bytes(10**6))] * len(s)),
        (tensor("float32", 5), lambda s: s),
        (tensor("uint8"), lambda s: np.full(len(s), 256)),
    ],
    ids=["inflates", "size", "range"],
)
def test_values_that_do_not_fit_their_feature_are_refused(tmp_path, pair):
    with pytest.raises(gb.StorageError, match="steps/action does not hold"):
        gb.read(rlds(tmp_path, {"steps/action": pair}))


def test_a_template_cannot_leave_the_folder(tmp_path):
    (inner := tmp_path / "inner").mkdir()
    (rlds(inner) / SHARD).rename(tmp_path / "outside")
    info = {"name": "toy", "splits": [{"name": "train", "filepathTemplate": "../outside"}]}
    (inner / "dataset_info.json").write_text(json.dumps(info))
    with pytest.raises(gb.StorageError, match="no file of 'train' like"):
        gb.read(inner)


def test_one_shard_is_refused_with_what_to_pass(tmp_path):
    with pytest.raises(gb.StorageError, match=r"an RLDS set\. Pass its folder"):
        gb.read(rlds(tmp_path) / SHARD)


def test_no_framework_is_imported(tmp_path):
    code = (
        "import sys, garage_batches as gb; gb.read(sys.argv[1]);"
        "assert not {'torch', 'tensorflow', 'tfrecord'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, rlds(tmp_path)], check=True)
