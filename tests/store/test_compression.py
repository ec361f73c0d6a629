"""Compressed frames."""

import concurrent.futures
import pickle
import re
import tempfile
import tracemalloc
import zlib

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import garage_batches as gb
from garage_batches import strategies as gbst
from garage_batches.core.layout import RowType
from garage_batches.core.nest import leaves, map_leaves
from garage_batches.store import codecs, columns
from garage_batches.store.compression import codecs_for
from garage_batches.store.manifest import read_manifest
from tests.store.samples import assert_identical, codecs_of, forge, pictures, write_shards

zstandard = pytest.importorskip("zstandard")
simplejpeg = pytest.importorskip("simplejpeg")

PICTURES = pictures()
IMAGE = RowType(np.dtype(np.uint8), (8, 12, 3))


def names_for(compression, space):
    found = codecs_for(compression, gb.EnvSpec(space, spaces.Discrete(2)))
    return map_leaves(lambda codec: codec and codec.name, found)


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("compression", "wanted"),
    [
        (None, (None, None, None)),
        ("zstd", ("zstd", None, "zstd")),
        ("jpeg", ("jpeg", None, "zstd")),
        ({"image": "jpeg", "state": "zstd"}, ("jpeg", "zstd", None)),
    ],
)
def test_which_leaves_are_compressed(compression, wanted):
    assert tuple(names_for(compression, PICTURES.env_spec.observation_space).values()) == wanted


def test_keys_reach_into_nests():
    space = spaces.Dict(arms=spaces.Tuple([pixels(8, 8), pixels(8, 8)]), top=pixels(8, 8))
    assert names_for({"arms": "jpeg"}, space) == {"arms": ("jpeg", "jpeg"), "top": None}
    assert names_for({"arms": {1: "zstd"}}, space) == {"arms": (None, "zstd"), "top": None}


@pytest.mark.parametrize(
    ("compression", "space", "message"),
    [
        ("png", pixels(8, 8), "must be 'zstd', 'jpeg', 'none', None"),
        (True, pixels(8, 8), "must be 'zstd', 'jpeg', 'none', None"),
        ({"a": "zstd"}, pixels(8, 8), "names 'a', but observations has no keys"),
        ({"b": "zstd"}, spaces.Dict(a=pixels(8, 8)), r"has the keys \['a'\]"),
        ({"a": "zstd"}, spaces.Dict(a=spaces.Text(3)), r"observations\['a'\] is text"),
        ({"a": "jpeg"}, spaces.Dict(a=pixels(64)), r"observations\['a'\] has no 8-bit image"),
        ("jpeg", spaces.Box(0, 1, (32, 32, 3)), "no 8-bit image"),
        ("jpeg", spaces.Box(0, 9, (32, 32, 3), np.uint8), "no 8-bit image"),
        ("jpeg", pixels(32, 32, 4), "no 8-bit image"),
        ("jpeg", pixels(7, 7, 3), "no 8-bit image"),
    ],
)
def test_what_cannot_be_compressed_so_is_refused(compression, space, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        gb.DatasetWriter(tmp_path / "a", gb.EnvSpec(space, space), compression=compression)
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize("kind", ["episode", "time_step", "segment"])
@settings(max_examples=10)
@given(data=st.data())
def test_any_observations_come_back_from_zstd_identical(kind, data):
    batch = data.draw(getattr(gbst, f"{kind}_batches")())

    def every_leaf(specs):
        if isinstance(specs, (dict, tuple)):
            members = specs.items() if isinstance(specs, dict) else enumerate(specs)
            return {key: every_leaf(sub) for key, sub in members}
        return None if specs.kind == "Text" else "zstd"

    with tempfile.TemporaryDirectory() as folder:
        gb.save(batch, folder, compression=every_leaf(batch.env_spec._observation_leaves))
        assert_identical(gb.load(folder), batch)
        if kind == "episode":
            assert_identical(gb.Dataset(folder)[::-1], batch[::-1])


@pytest.mark.parametrize("shape", [(8, 12, 3), (3, 8, 12), (8, 12), (8, 12, 1), (1, 8, 12)])
def test_jpeg_is_close_and_leaves_the_rest_exact(shape, tmp_path):
    batch = pictures(shape=shape)
    gb.save(batch, tmp_path, compression="jpeg")
    loaded = gb.load(tmp_path)
    assert loaded == gb.Dataset(tmp_path)[:]
    for field in ("observations", "last_observations"):
        found, wanted = getattr(loaded, field), getattr(batch, field)
        assert np.abs(found["image"].astype(int) - wanted["image"]).max() <= 3
        assert all(np.array_equal(found[key], wanted[key]) for key in ("state", "depth"))


def test_shards_with_and_without_compression_are_read_together(tmp_path, access):
    for run, compression in zip(PICTURES, [None, "zstd", None], strict=True):
        write_shards(tmp_path, [run], compression=compression)
    assert_identical(gb.load(tmp_path), PICTURES)
    assert_identical(gb.Dataset(tmp_path)[[2, 1, 0, 1]], PICTURES[[2, 1, 0, 1]])
    gb.save(gb.Dataset(tmp_path), tmp_path, compression="none")
    assert (codecs_of(tmp_path), gb.load(tmp_path)) == ([[None] * 3], PICTURES)


def test_compressed_shards_of_other_dtypes_are_widened(tmp_path):
    def deeper(observations):
        return observations | {"depth": observations["depth"].astype(np.int64)}

    fields = {x: deeper(getattr(PICTURES[1], x)) for x in ("observations", "last_observations")}
    write_shards(tmp_path, [PICTURES[0], PICTURES[1].evolve(**fields)], compression="zstd")
    assert_identical(gb.Dataset(tmp_path)[::-1], gb.load(tmp_path)[::-1])
    assert gb.load(tmp_path).observations["depth"][:, 0, 2].tolist() == [0, 2, 6, 8, 10]


def test_replaced_record_files_are_deleted(tmp_path):
    for _ in range(2):
        gb.save(PICTURES, tmp_path, compression="zstd")
    assert len(list(tmp_path.glob("shard-*"))) == 1


def test_the_sizes_on_disk_are_those_of_the_files(tmp_path):
    write_shards(tmp_path, PICTURES.split(), compression="zstd")
    sizes = read_manifest(tmp_path).sizes_on_disk()
    for pattern, size in {
        "observations.0.*": sizes["observations['image']"],
        "*": sum(sizes.values()),
    }.items():
        assert size == sum(file.stat().st_size for file in tmp_path.glob(f"shard-*/{pattern}"))


@pytest.fixture
def decoded(monkeypatch):
    """The records that are decoded."""
    records, decode = [], codecs.Codec.decode_into

    def spy(codec, given, *arguments):
        records.extend(map(bytes, given))
        return decode(codec, given, *arguments)

    monkeypatch.setattr(codecs.Codec, "decode_into", spy)
    return records


@pytest.mark.parametrize(
    "sampler",
    [
        lambda x: gb.TransitionSampler(x, seed=0),
        lambda x: gb.TransitionSampler(x, n_steps=2, gamma=0.5, frames=gb.FrameStack(3), seed=0),
        lambda x: gb.WindowSampler(x, 3, padding="repeat", seed=0),
    ],
)
def test_a_sample_is_as_from_memory_and_decodes_each_frame_once(tmp_path, sampler, decoded):
    gb.save(PICTURES, tmp_path, compression={"image": "zstd"})
    stored = gb.Dataset(tmp_path)
    for dataset in (stored, gb.Dataset.concatenate(stored.select(0), stored.select([1, 2]))):
        decoded.clear()
        assert sampler(dataset).sample(200) == sampler(PICTURES).sample(200)
        assert len(decoded) == len(set(decoded)) == 12


def test_only_reading_observations_decodes_them(tmp_path, decoded):
    gb.save(PICTURES, tmp_path, compression="zstd")
    dataset = gb.Dataset(tmp_path)
    chosen = dataset.select(dataset.episode_infos_by_episode["number"] > 0)
    train, val = gb.train_val_split(chosen.with_rewards(-chosen.rewards), 0.5, seed=0, lazy=True)
    both = pickle.loads(pickle.dumps(gb.Dataset.concatenate(train, val)))
    assert sorted(both.total_rewards) == [-34, -12]
    assert (len(both.actions), len(both.env_infos["note"])) == (7, 7)
    states = both.select(observations=["state"])
    states.verify()
    gb.Normalizer.fit(states)
    gb.WindowSampler(both, offsets={"observations": {"state": [0]}}).sample(8)
    assert not decoded


def test_threads_share_a_compressed_dataset(tmp_path):
    batch = pictures(shape=(64, 64, 3))
    gb.save(batch, tmp_path, compression="zstd")
    dataset = gb.Dataset(tmp_path)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda i: dataset[i % 3] == batch[i % 3], range(60)))


def test_shards_end_by_the_size_before_compression(tmp_path):
    # An observation takes 288 + 8 + 512 bytes, so these episodes have 2.4, 3.2 and 4.0 kB of them.
    write_shards(tmp_path, [PICTURES], compression="zstd", shard_bytes=6500)
    assert [len(batch) for batch in gb.Dataset(tmp_path).iter_shards()] == [2, 1]


@pytest.fixture(params=["mapped", "read"])
def access(request, monkeypatch):
    if request.param == "read":
        monkeypatch.setattr(columns, "MAPPED_RECORD_BYTES", 0)


def sampled(folder):
    gb.TransitionSampler(gb.Dataset(folder))[:]


@pytest.mark.parametrize("compression", ["zstd", "jpeg"])
def test_a_changed_bit_in_a_frame_is_refused_by_file_and_row(tmp_path, compression, access):
    gb.save(PICTURES, tmp_path, compression=compression)
    (file,) = tmp_path.glob("*/observations.0.bin")
    data, stops = file.read_bytes(), np.load(file.with_suffix(".npy"))[:, 1]
    for at in range(len(data) - 1, -1, -len(data) // 13):
        file.write_bytes(data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :])
        for read in (gb.load, sampled):
            row = np.count_nonzero(stops <= at)
            with pytest.raises(gb.StorageError, match=f"{re.escape(str(file))} .* row {row} "):
                read(tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda spans: spans[4],
        lambda spans: (spans[2, 0], spans[3, 1]),
        lambda spans: (0, 0),
        lambda spans: (-5, spans[3, 1]),
        lambda spans: (spans[3, 0], 2**62),
    ],
)
def test_a_damaged_offset_never_gives_another_frame(tmp_path, damage, access):
    gb.save(PICTURES, tmp_path, compression="zstd")
    (file,) = tmp_path.glob("*/observations.0.npy")
    spans = np.load(file)
    spans[3] = damage(spans)
    forge(tmp_path, file.name, spans)
    with pytest.raises(gb.StorageError, match=r"offsets in observations\.0\.npy are: row 3 "):
        sampled(tmp_path)


def test_a_record_file_that_is_cut(tmp_path, access):
    gb.save(PICTURES, tmp_path, compression="zstd")
    dataset = gb.Dataset(tmp_path)
    (file,) = tmp_path.glob("*/observations.0.bin")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(gb.StorageError, match="the manifest calls for"):
        gb.Dataset(tmp_path)
    with pytest.raises(gb.StorageError, match=f"{re.escape(str(file))} is damaged"):
        dataset[2]


def zstd(data, **options):
    return zstandard.ZstdCompressor(**options).compress(data)


def jpeg(*shape):
    colours = "GRAY" if shape[2] == 1 else "RGB"
    return simplejpeg.encode_jpeg(np.zeros(shape, np.uint8), colorspace=colours)


@pytest.mark.parametrize(
    ("codec", "make", "message"),
    [
        (codecs.ZSTD, lambda: zstd(bytes(1 << 24)), "would decode to 16,777,216 bytes"),
        (codecs.ZSTD, lambda: zstd(bytes(287)), "would decode to 287 bytes"),
        (codecs.ZSTD, lambda: zstd(bytes(288), write_content_size=False), "would decode"),
        (codecs.ZSTD, lambda: zstd(bytes(288))[:-1], "would decode to 0 bytes"),
        (codecs.ZSTD, lambda: jpeg(8, 12, 3), "not a Zstandard frame"),
        (codecs.JPEG, lambda: jpeg(1000, 1000, 3), r"shape \(1000, 1000, 3\)"),
        (codecs.JPEG, lambda: jpeg(12, 8, 3), r"shape \(12, 8, 3\)"),
        (codecs.JPEG, lambda: jpeg(8, 12, 1), r"shape \(8, 12, 1\)"),
        (codecs.JPEG, lambda: jpeg(8, 12, 3)[:-9], "not a JPEG"),
        (codecs.JPEG, lambda: zstd(bytes(288)), "not a JPEG"),
    ],
)
def test_another_frame_under_a_right_checksum_is_not_decoded(codec, make, message):
    data = make()
    record = data + zlib.crc32(data).to_bytes(4, "little")
    tracemalloc.start()
    try:
        with pytest.raises(codecs.RecordError, match=message):
            codec.decode(record, IMAGE)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_pickled_codec_decodes():
    chosen = pickle.loads(pickle.dumps(codecs_for("zstd", PICTURES.env_spec)))
    (_, codec), *_ = leaves(chosen)
    frame = PICTURES.observations["image"][1]
    assert np.array_equal(codec.decode(codec.encode(frame), IMAGE), frame)
