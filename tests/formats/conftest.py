import pytest


@pytest.fixture(params=["hdf5", "npz"])
def file(request, tmp_path):
    """A path for a flat file in each container."""
    return tmp_path / f"data.{request.param}"


@pytest.fixture
def h5py():
    return pytest.importorskip("h5py")
