"""Batches whose dtypes, widths and fields differ, in one shard or in several."""

import contextlib
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import garage_batches as gb
from garage_batches.store import draft, shards, transaction
from garage_batches.store.parts import Part
from tests.builders import SCALAR_SPEC, TERMINAL, runs, two_episodes
from tests.store.crashes import EPISODES
from tests.store.samples import assert_identical, manifest_of, rewrite_manifest, write_shards


def append_all(path, batches, **options):
    with gb.DatasetWriter(path, batches[0].env_spec, fill_missing=True, **options) as writer:
        for batch in batches:
            writer.append(batch)
    return path


READERS = {
    "load": gb.load,
    "slice": lambda path: gb.Dataset(path)[:],
    "reversed": lambda path: gb.Dataset(path)[::-1][::-1],
    "iteration": lambda path: gb.EpisodeBatch.concatenate(*gb.Dataset(path)),
}
each_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)
each_writer = pytest.mark.parametrize("write", [append_all, write_shards])


def seeded(*seeds):
    return [two_episodes(episode_infos={"seed": x}) for x in seeds]


def stored_bytes(path):
    return [sum(x.stat().st_size for x in shard.iterdir()) for shard in path.glob("shard-*")]


@each_writer
@each_reader
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.int64([2**62 + 1, 0]), np.uint64([2**63 + 5, 1])),
        (np.float64([-1, 2]), np.int64([2**62 + 1, 0])),
        (np.int64([3, 4]), np.float32([0.5, 1])),
    ],
)
def test_integers_and_floats_keep_their_values(tmp_path, write, read, first, second):
    found = read(write(tmp_path, seeded(first, second))).episode_infos_by_episode["seed"]
    assert found.tolist() == first.tolist() + second.tolist()


@pytest.mark.parametrize("between", ["nothing", "flush", "close"])
@pytest.mark.parametrize("order", [1, -1])
def test_values_that_no_one_dtype_holds_are_refused(tmp_path, between, order):
    """Both dtypes have been met before either value that clashes."""
    *accepted, refused = seeded([0, 1], [2.0, 3.0], *([2**62 + 1, 0], [0.5, 1])[::order])
    writer = gb.DatasetWriter(tmp_path, SCALAR_SPEC)
    for batch in accepted:
        writer.append(batch)
    if between == "flush":
        writer.flush()
    elif between == "close":
        writer.close()
        writer = gb.DatasetWriter(tmp_path, SCALAR_SPEC)
    with writer, pytest.raises(gb.BatchError, match=r"\['seed'\] joins float64 and int64"):
        writer.append(refused)
    found = gb.load(tmp_path).episode_infos_by_episode["seed"].tolist()
    assert found == [0, 1, 2, 3, *([2**62 + 1, 0] if order == 1 else [0.5, 1])]


def test_such_values_are_refused_in_shards_that_workers_wrote(tmp_path):
    with contextlib.closing(transaction.Transaction(tmp_path, SCALAR_SPEC, overwrite=True)) as job:
        draft = job.start
        for part in map(Part.of, seeded([2**62 + 1, 0], [0.5, 1])):
            draft = draft.admit(gb.EpisodeBatch, SCALAR_SPEC, part.files, fill_missing=True)
            draft = draft.add([shards.write_shard(tmp_path, [part])])
        with pytest.raises(gb.BatchError, match="No dtype holds"):
            job.commit(draft)


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="needs a wide long double")
@each_reader
def test_such_values_that_an_earlier_release_stored_are_read_exactly(tmp_path, read, monkeypatch):
    monkeypatch.setattr(draft, "doubtful", lambda _: [])  # as it wrote them
    write_shards(tmp_path, seeded([2**62 + 1, 0], [0.5, 1]))
    found = read(tmp_path).episode_infos_by_episode["seed"]
    assert (int(found[0]), found[1:].tolist()) == (2**62 + 1, [0, 0.5, 1])


def test_small_integers_and_floats_share_a_shard(tmp_path):
    append_all(tmp_path, seeded([0, 1], [0.5, 1]) * 10)
    assert len(stored_bytes(tmp_path)) == 1


INFOS = st.fixed_dictionaries(
    {},
    optional={
        "n": st.sampled_from([np.int8([1, 2]), np.uint32([7, 2**31]), np.float16([0.5, 1])]),
        "text": st.sampled_from([np.array(["a", ""]), np.array(["longer", "b"])]),
        "in": st.fixed_dictionaries({}, optional={"x": st.just(np.ones((2, 3)))}),
    },
)


@settings(max_examples=20)
@given(st.lists(INFOS, min_size=1, max_size=4), st.sampled_from([1, 500, 10**6]))
def test_any_division_into_shards_reads_as_the_batches_joined(infos, shard_bytes):
    batches = [two_episodes(episode_infos=x) for x in infos]
    wanted = gb.EpisodeBatch.concatenate(*batches, fill_missing=True)
    with tempfile.TemporaryDirectory() as path:
        append_all(path, batches, shard_bytes=shard_bytes)
        for read in READERS.values():
            assert read(path) == wanted


def many_steps_and_one_wide_info():
    """2,000 steps of 21 bytes, and 2 whose info takes 2,000 bytes each."""
    plain = runs([range(11)] * 200, [TERMINAL] * 200, cls=gb.EpisodeBatch)
    return [plain, EPISODES[0].evolve(env_infos={"note": np.array(["x" * 500, ""])})]


@pytest.mark.parametrize("order", [1, -1])
def test_one_wide_info_does_not_widen_a_shard_past_its_size(tmp_path, order):
    batches = many_steps_and_one_wide_info()[::order]
    append_all(tmp_path, batches, shard_bytes=100_000)
    assert max(stored_bytes(tmp_path)) < 100_000
    assert_identical(gb.load(tmp_path), gb.EpisodeBatch.concatenate(*batches, fill_missing=True))


def test_variable_width_text_counts_at_the_width_that_it_is_stored_in(tmp_path):
    if not hasattr(np.dtypes, "StringDType"):
        pytest.skip("needs numpy 2")
    notes = np.array(["x" * 500] + [""] * 1999, "T")
    batch = many_steps_and_one_wide_info()[0].evolve(env_infos={"note": notes})
    append_all(tmp_path, [batch], shard_bytes=1_000_000)
    assert max(stored_bytes(tmp_path)) < 1_010_000
    assert_identical(gb.load(tmp_path), batch)


def test_a_shard_that_widening_would_swell_is_given_in_several_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_WIDENED_BYTES", 500_000)
    batches = many_steps_and_one_wide_info()
    found = list(gb.Dataset(write_shards(tmp_path, batches, fill_missing=True)).iter_shards())
    # A run of 10 steps then takes 10 * (21 + 2,000 + 1) + 13 = 20,233 bytes, so 24 fit.
    assert [len(batch) for batch in found] == [24] * 8 + [8, 1]
    wanted = gb.EpisodeBatch.concatenate(*batches, fill_missing=True)
    assert_identical(gb.EpisodeBatch.concatenate(*found), wanted)


def test_a_field_that_a_shard_lacks_takes_its_default(tmp_path):
    batch = two_episodes().to_trajectories()
    gb.save(batch, tmp_path)
    document = manifest_of(tmp_path)
    del document["layouts"][0]["from_reset"], document["shards"][0]["crc32"]["from_reset.0.npy"]
    rewrite_manifest(tmp_path, document)
    later = batch.evolve(
        from_reset=np.array([False, True]), step_types=np.int8([1, 1, 1, 2, 0, 1, 3])
    )
    with gb.DatasetWriter(tmp_path, SCALAR_SPEC) as writer:
        writer.append(later)
    dataset = gb.Dataset(tmp_path)
    for found in (gb.load(tmp_path), dataset[:], gb.TrajectoryBatch.concatenate(*dataset)):
        assert found.from_reset.tolist() == [True, True, False, True]
