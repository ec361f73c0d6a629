"""lerobot on copies whose frames were copied as they are stored, and perhaps patched."""

import numpy as np
import pytest

import garage_batches as gb
from tests.formats.lerobot_files import CAMERA, noisy_runs
from tests.formats.test_lerobot_copies import REAL_SETS, copied, opened
from tests.formats.test_lerobot_cuts import CODINGS, SIZE, filmed_set
from tests.lerobot import reference
from tests.lerobot.test_tools import delete, merge


def frames_by(decoder, folder, name, fps=10):
    """In order, and then backwards, which makes the decoder seek."""
    dataset = reference.load(folder, fps=fps, decoder=decoder)
    frames = reference.column(dataset, name)
    for row in range(len(dataset))[::-3]:
        frame = dataset[row][name]
        is_depth = name in dataset.meta.depth_keys
        frame = np.moveaxis(frame.numpy(), -3, -1) if is_depth else reference.as_bytes(frame)
        np.testing.assert_array_equal(frame, frames[row])
    return frames


# lerobot's decoders miss frames of open groups, and of HEVC with B-frames, in the source too.
@pytest.mark.parametrize(
    "coding", sorted(CODINGS.keys() - {"mpeg4", "open groups", "hevc", "closed hevc"})
)
def test_lerobot_sees_the_sources_pixels_in_a_trimmed_copy(tmp_path, coding):
    whole = copied(filmed_set(tmp_path / "a", **CODINGS[coding]), tmp_path / "whole")
    cuts = {"patch first": ([3, 3], [9, 23]), "packet first": ([0, 2], [10, 20])}
    for name, (starts, stops) in cuts.items():
        copy = copied(opened(whole).crop(starts, stops), tmp_path / name)
        rows = [*range(starts[0], stops[0]), *range(11 + starts[1], 11 + stops[1])]
        for decoder in reference.DECODERS:
            expected = reference.column(reference.load(whole, decoder=decoder), CAMERA)[rows]
            np.testing.assert_array_equal(frames_by(decoder, copy, CAMERA), expected)


@pytest.mark.parametrize("codec", ["libsvtav1", "h264"])
def test_edits_of_lerobots_own_recording_merge_with_it(tmp_path, codec):
    from lerobot.configs.video import RGBEncoderConfig

    names, depth = ["height", "width", "channels"], "observation.images.depth"
    features = {
        CAMERA: {"dtype": "video", "shape": (*SIZE, 3), "names": names},
        depth: {"dtype": "video", "shape": (*SIZE, 1), "names": names},
        "action": {"dtype": "float32", "shape": (2,), "names": ["x", "y"]},
    }
    features[depth]["info"] = {"is_depth_map": True}
    frames = noisy_runs([18], (*SIZE, 3)).observations["top"]
    steps = [
        {CAMERA: x, depth: 500 + x[..., :1].astype(np.uint16), "action": np.float32([i, -i])}
        for i, x in enumerate(frames)
    ]
    episodes = [[x | {"task": "go"} for x in steps[a:b]] for a, b in ((0, 5), (5, 12), (12, 18))]
    options = {"rgb_encoder": RGBEncoderConfig(vcodec=codec)}
    source = reference.record(tmp_path / "source", features, episodes, **options)
    dataset = opened(source)
    edits = {
        "dropped": (dataset.select([0, 2]), [*range(5), *range(12, 18)]),
        "relabelled": (dataset.with_episode_infos(task=[*"abc"]), [*range(18)]),
        "trimmed": (dataset.select([1, 2]).crop(1, 5), [*range(6, 10), *range(13, 17)]),
    }
    copies = [copied(view, tmp_path / name) for name, (view, _) in edits.items()]
    merge(tmp_path / "merged", source, *copies)
    rows = [*range(18), *(row for _, kept in edits.values() for row in kept)]
    for name in (CAMERA, depth):
        for decoder in reference.DECODERS:
            expected = frames_by(decoder, source, name)[rows]
            np.testing.assert_array_equal(frames_by(decoder, tmp_path / "merged", name), expected)
    theirs = delete(tmp_path / "theirs", source, [1]).meta.stats
    ours = reference.load(copies[0]).meta.stats
    for name in features:
        for key in ("min", "max", "mean", "std"):
            np.testing.assert_allclose(ours[name][key], theirs[name][key], 1e-5)
    delete(tmp_path / "less", copies[2], [0])
    assert gb.read(tmp_path / "less").actions[:, 0].tolist() == [13, 14, 15, 16]


@pytest.mark.parametrize("name", [name for name in REAL_SETS if name.startswith("lerobot")])
def test_trimmed_real_sets_load_and_merge_with_whole_ones(real_data, tmp_path, name):
    source = opened(real_data / name, **REAL_SETS[name]).select([1])
    gb.write(source, whole := tmp_path / "whole", format="lerobot")
    gb.write(source.crop(5, 12), trimmed := tmp_path / "trimmed", format="lerobot")
    merged = merge(tmp_path / "merged", whole, trimmed)
    for step in range(7):
        before, after = merged[5 + step], merged[source.num_steps + step]
        for key in (*merged.meta.camera_keys, "action"):
            np.testing.assert_array_equal(after[key], before[key])
