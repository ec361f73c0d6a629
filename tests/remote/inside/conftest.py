"""These tests are collected only where nothing but loopback can be reached."""

import contextlib
import os

import pytest

from garage_batches.files.remote import ranges, requests
from tests.remote.servers import Moto, Server


@pytest.fixture(scope="session")
def s3():
    """moto's S3, which any s3:// URL without `storage_options` leads to."""
    with contextlib.closing(Moto()) as moto:
        os.environ["AWS_ENDPOINT_URL"] = moto.endpoint
        yield moto


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    with contextlib.closing(Server(tmp_path_factory.mktemp("served"))) as server:
        os.environ["HF_ENDPOINT"] = server.endpoint
        yield server


@pytest.fixture
def server(shared_server):
    """Our own server, with no faults and an empty log. Any hf:// URL leads to it."""
    shared_server.reset()
    return shared_server


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """The default cache, which is empty. Nothing is in memory either, and retries do not wait."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("GARAGE_BATCHES_CACHE", str(folder))
    monkeypatch.setattr(requests, "PAUSES", (0,) * len(requests.PAUSES))
    ranges.MEMORY.clear()
    return folder
