"""Ray's reading and writing at a URL. tests/remote/inside/test_ray.py runs these in isolation."""

import contextlib

import pytest

import garage_batches as gb
from garage_batches import ray as gbr
from tests.ray.cluster import two_nodes
from tests.remote.servers import Moto
from tests.store.crashes import EPISODES
from tests.store.samples import pictures, write_shards


@pytest.fixture(scope="module")
def s3():
    with contextlib.closing(Moto()) as moto, two_nodes():
        moto.options = {"storage_options": {"endpoint_url": moto.endpoint}}
        yield moto


def test_workers_read_and_write_with_nothing_but_the_url(s3):
    runs, source, copy = pictures(), s3.url(), s3.url()
    write_shards(source, runs.split(), **s3.options)
    ds = gbr.read_dataset(source, cache=False, **s3.options)
    gbr.write_dataset(ds, copy, compression="zstd", **s3.options)
    gbr.write_dataset(ds.limit(1), copy, append=True, **s3.options)
    assert gb.load(copy, **s3.options) == runs[[0, 1, 2, 0]]


def test_another_format_is_read(s3):
    gb.write(EPISODES, url := s3.url("a.parquet"), format="parquet", **s3.options)
    gbr.write_dataset(gbr.read_dataset(url, **s3.options), copy := s3.url(), **s3.options)
    assert gb.load(copy, **s3.options) == EPISODES.to_trajectories()


def test_a_damaged_shard_fails_the_job_and_leaves_the_old_data(s3):
    gb.save(EPISODES, source := s3.url(), **s3.options)
    gb.save(EPISODES[0], copy := s3.url(), **s3.options)
    (file,) = s3.fs.glob(f"{source}/*/rewards.0.npy")
    s3.fs.pipe_file(file, s3.fs.cat_file(file)[:-1] + b"\1")
    with pytest.raises(Exception, match=r"rewards\.0\.npy is damaged"):
        gbr.write_dataset(gbr.read_dataset(source, **s3.options), copy, **s3.options)
    assert gb.load(copy, **s3.options) == EPISODES[0]
