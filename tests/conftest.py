"""What every test may use.

GARAGE_BATCHES_TEST_DEVICE says where the `device` fixture puts tensors:

- `cpu`, the default.
- `cuda`, as in `make test-gpu`.
- `stand-in`: the strict imitation of CUDA in tests/stand_in.py, with Triton's interpreter for
  kernels. Only the tests that use `device` run. Mark those that need what it lacks (backward
  passes, compiling, other threads or processes) with `@pytest.mark.real_device`.

Two more fixtures skip on the CPU. `device_without_float64` is the stand-in's `mps:0`. `waits` lists
what made the host wait for the device, on the stand-in and on CUDA:

    with waits() as waited:
        sampler.sample(8)
    assert waited == []  # or len(waited) <= 1

A wait is a copy to the host, a blocking copy to the device, or an operation that needs values on
the host, such as `item`, `nonzero` or indexing by a mask. A non-blocking copy to the device is not
one, even from pageable memory, which is staged before the call returns.
"""

import contextlib
import gc
import os
import sys
import warnings
from pathlib import Path

import hypothesis
import pytest

from garage_batches.files.remote.services import Service
from tests.remote.isolation import is_isolated

DEVICE = os.environ.get("GARAGE_BATCHES_TEST_DEVICE", "cpu")
STAND_IN = DEVICE == "stand-in"
if DEVICE == "cpu" or STAND_IN:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported

hypothesis.settings.register_profile(
    "quick", derandomize=True, max_examples=30, deadline=None, database=None
)
hypothesis.settings.register_profile(
    "brief", hypothesis.settings.get_profile("quick"), max_examples=10
)
hypothesis.settings.register_profile("thorough", max_examples=2000, deadline=None)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_configure(config):
    config.addinivalue_line("markers", "real_device: needs what the stand-in for CUDA lacks")
    config.addinivalue_line("markers", "posix(what): needs something that Windows lacks")
    if STAND_IN:
        from tests import stand_in

        stand_in.install()


def pytest_collection_modifyitems(config, items):
    if STAND_IN:
        config.hook.pytest_deselected(items=[x for x in items if not _suits_stand_in(x)])
        items[:] = filter(_suits_stand_in, items)


def pytest_runtest_setup(item):
    if sys.platform == "win32" and (marker := item.get_closest_marker("posix")):
        pytest.skip(f"Windows has no {marker.args[0]}")


def pytest_collection_finish():
    gc.freeze()  # or each full collection goes through all of torch and JAX


def _suits_stand_in(item):
    # `on_backend` asks for the device only once it knows its back end.
    backend = item.callspec.params.get("on_backend") if hasattr(item, "callspec") else None
    uses_device = "device" in item.fixturenames or backend in ("torch", "triton")
    return uses_device and not item.get_closest_marker("real_device")


@pytest.fixture(scope="session", autouse=True)
def no_network():
    """A URL that needs a network fails its test, except in tests/remote/inside."""

    def client(service):
        if not service.url.startswith(("local://", "memory://", "zip://")):
            pytest.fail(f"{service.url} would be contacted. Move this to tests/remote/inside.")
        return connected.fget(service)

    connected = Service.client
    with pytest.MonkeyPatch.context() as patch:
        if not is_isolated():
            patch.setattr(Service, "client", property(client))
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of data sets that other people recorded."""
    folder = os.environ.get("GARAGE_BATCHES_REAL_DATA")
    if not folder:
        pytest.skip("GARAGE_BATCHES_REAL_DATA is not set")
    return Path(folder)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def device(torch):
    """Where tensor tests run."""
    if STAND_IN:
        from tests import stand_in

        with stand_in.Devices():
            yield torch.device("cuda", 0)
    else:
        yield torch.empty(0, device=DEVICE).device


@pytest.fixture
def device_without_float64(torch, device):
    """A device on which any float64 tensor is a TypeError, as on Apple's GPUs."""
    if not STAND_IN and device.type != "mps":
        pytest.skip("needs MPS or the stand-in")
    return torch.device("mps", 0)


@pytest.fixture
def waits(torch, device):
    """A context manager whose list, after the block, has an entry for each wait in it."""
    if STAND_IN:
        from tests import stand_in

        return stand_in.waits
    if device.type != "cuda":
        pytest.skip("needs CUDA or the stand-in")

    @contextlib.contextmanager
    def waits_on_cuda():
        waited = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", ".*synchronizing CUDA operation")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield waited
            finally:
                torch.cuda.set_sync_debug_mode("default")
        for warning in caught:
            if "called a synchronizing CUDA operation" in str(warning.message):
                waited.append(f"{warning.filename}:{warning.lineno}")

    return waits_on_cuda
