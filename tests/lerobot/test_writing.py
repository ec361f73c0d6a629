"""lerobot's loader and trainer on folders that we write."""

import json
import re

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.core.nest import leaves
from garage_batches.core.schema import contents
from garage_batches.formats.lerobot import series
from garage_batches.tables import export
from tests.formats.lerobot_files import filmed_runs, noisy_runs, numbers_in, rich_runs, row_numbers
from tests.formats.test_lerobot_copies import REAL_SETS, copy_of_real_set
from tests.lerobot import reference
from tests.lerobot.test_reading import assert_same_windows


def write(batch, folder, fps=10, **options):
    gb.write(batch, folder, format="lerobot", metadata={"fps": fps}, **options)
    return folder


@pytest.mark.parametrize("decoder", reference.DECODERS)
@pytest.mark.parametrize("shape", [(32, 48, 3), (17, 49, 3), (240, 320, 3)])
def test_lerobot_loads_every_pixel(tmp_path, decoder, shape):
    batch = noisy_runs([5, 1, 4], shape)
    theirs = reference.load(write(batch, tmp_path), decoder=decoder)
    np.testing.assert_array_equal(
        reference.column(theirs, "observation.top"), batch.observations["top"]
    )


@pytest.mark.parametrize("decoder", reference.DECODERS)
@pytest.mark.parametrize("compression", ["h264", "av1", "jpeg"])
def test_lerobot_loads_compressed_cameras(tmp_path, decoder, compression):
    batch = filmed_runs([5, 1, 4])
    frames = batch.observations["top"].copy()
    frames[:, 16:] = 200, 30, 60
    batch = batch.evolve(observations={"top": frames}, last_observations=batch.last_observations)
    theirs = reference.load(write(batch, tmp_path, compression=compression), decoder=decoder)
    for frames in (
        reference.column(theirs, "observation.top"),
        gb.read(tmp_path).observations["top"],
    ):
        assert numbers_in(frames) == row_numbers([5, 1, 4])
        assert abs(frames[:, 24:].mean((0, 1, 2)) - [200, 30, 60]).max() < 4


@pytest.mark.parametrize("decoder", reference.DECODERS)
@pytest.mark.parametrize(("fps", "compression"), [(10, None), (29.97, None), (29.97, "h264")])
def test_lerobot_finds_the_right_frame_at_every_row_that_we_write(
    tmp_path, monkeypatch, fps, compression, decoder
):
    monkeypatch.setattr(export, "CHUNK_BYTES", 1)
    monkeypatch.setattr(series, "DATA_MB", 1e-6)
    monkeypatch.setattr(series, "_VIDEO_SECONDS", 8 / fps)
    monkeypatch.setattr(series, "FILES_IN_CHUNK", 2)
    lengths = [5, 1, 2, 17, 4]
    batch = filmed_runs(lengths).with_episode_infos(task=np.array([*"abcba"]))
    items = list(
        reference.load(write(batch, tmp_path, fps, compression=compression), decoder=decoder)
    )
    frames = np.stack([reference.as_bytes(item["observation.top"]) for item in items])
    assert numbers_in(frames) == row_numbers(lengths)
    assert [item["action"][0] for item in items] == row_numbers(lengths)
    assert [2 * item["next.reward"] for item in items] == row_numbers(lengths)
    assert [item["task"] for item in items] == np.repeat([*"abcba"], lengths).tolist()
    assert_same_windows(tmp_path)


@pytest.mark.parametrize("decoder", reference.DECODERS)
def test_lerobot_finds_frames_late_in_a_long_recording(tmp_path, decoder):
    lengths, fps = [97] * 30, 0.7
    theirs = reference.load(
        write(filmed_runs(lengths), tmp_path, fps, compression="h264"), decoder=decoder
    )
    for row in range(2700, 2910, 3):
        frame = reference.as_bytes(theirs[row]["observation.top"])
        assert numbers_in(frame) == row_numbers(lengths)[row]


def test_lerobot_loads_nests_text_and_infos(tmp_path):
    batch = rich_runs()
    items = list(reference.load(write(batch, tmp_path)))
    grids = np.stack([item["observation.arm.0"] for item in items])
    np.testing.assert_array_equal(grids, batch.observations["arm"][0])
    assert [item["observation.a_b_"] for item in items] == batch.observations["a_b"].tolist()
    assert [item["task"] for item in items] == batch.env_infos["task"].tolist()
    assert [item["info.index"] for item in items] == [50, 51, 52, 53, 54]
    assert [item["next.done"] for item in items] == [False, True, True, False, False]


@pytest.mark.parametrize("name", REAL_SETS)
def test_lerobot_finds_a_real_set_in_its_copy(real_data, tmp_path, name):
    source = copy_of_real_set(real_data, name, tmp_path)
    batch, theirs = source[:], reference.load(tmp_path)
    assert (theirs.fps, len(theirs)) == (source.metadata.get("fps", 10), source.num_steps)
    assert theirs.meta.robot_type == source.metadata.get("robot_type")
    assert ("next.reward" in theirs.features) == ("rewards" not in source.unknown)
    assert ("next.truncated" in theirs.features) == ("endings" not in source.unknown)
    rows = np.linspace(0, len(theirs) - 1, 25).astype(int)
    items = [theirs[row] for row in rows.tolist()]
    names = json.loads((tmp_path / "meta/garage_batches/layout.json").read_text())["fields"]
    for field in ("observations", "actions", "rewards", "env_infos", "agent_infos"):
        for (_, (key, _)), (_, x) in zip(
            leaves(names[field]), leaves(contents(batch)[field]), strict=True
        ):
            if key in theirs.meta.camera_keys:
                found = np.stack([reference.as_bytes(item[key]) for item in items])
                np.testing.assert_array_equal(
                    found, x[rows] if x.shape[3] == 3 else np.moveaxis(x[rows], 1, 3)
                )
            elif key in theirs.features:
                # lerobot's loader makes every float a float32.
                expected = x[rows].astype(np.float32) if x.dtype.kind == "f" else x[rows]
                np.testing.assert_array_equal(
                    np.ravel([np.asarray(item[key]) for item in items]), expected.ravel()
                )
            else:
                assert field not in ("observations", "actions")
    tasks = batch.episode_infos_by_episode.get(
        "task", np.full(len(batch), source.metadata.get("task", ""))
    )
    tasks = batch.env_infos.get("task", tasks.repeat(batch.lengths))
    assert [item["task"] for item in items] == tasks[rows].tolist()


@pytest.mark.parametrize("name", ["derived-v30-video", "derived-v30-image"])
def test_lerobot_cannot_tell_a_copy_from_its_source(real_data, tmp_path, name):
    gb.write(gb.Dataset(real_data / "lerobot" / name), tmp_path, format="lerobot")
    source, copy = (
        reference.load(x, decoder="pyav") for x in (real_data / "lerobot" / name, tmp_path)
    )
    for row in range(0, len(source), 7):
        np.testing.assert_equal(
            *({k: np.asarray(x) for k, x in d[row].items()} for d in (copy, source))
        )
    for key in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(
            copy.meta.stats["action"][key], source.meta.stats["action"][key], 1e-4
        )


def test_lerobot_train_learns_from_what_we_write(tmp_path):
    batch = filmed_runs([12, 9])
    box, top = batch.env_spec.action_space, batch.env_spec.observation_space["top"]
    batch = batch.evolve(
        env_spec=gb.EnvSpec(spaces.Dict({"images.top": top, "state": box}), box),
        observations={"images.top": batch.observations["top"], "state": batch.actions},
        last_observations={
            "images.top": batch.last_observations["top"],
            "state": batch.actions[:2],
        },
    )
    policy = {"type": "act", "device": "cpu", "push_to_hub": "false", "use_vae": "false"}
    policy |= {"pretrained_backbone_weights": "null", "chunk_size": 4, "n_action_steps": 4}
    policy |= {"dim_model": 16, "n_heads": 2, "dim_feedforward": 16, "n_encoder_layers": 1}
    printed = reference.run(
        "train",
        *(f"--policy.{key}={value}" for key, value in (policy | {"optimizer_lr": 0.01}).items()),
        "--dataset.repo_id=local/set",
        f"--dataset.root={write(batch, tmp_path / 'set')}",
        f"--output_dir={tmp_path / 'run'}",
        *("--steps=20", "--log_freq=5", "--batch_size=8", "--num_workers=1", "--seed=0"),
        *("--wandb.enable=false", "--save_checkpoint=false"),
    )
    losses = list(map(float, re.findall(r" loss:(\S+)", printed)))
    assert len(losses) == 4
    assert losses[-1] < losses[0]
