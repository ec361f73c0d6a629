import os
from pathlib import Path

import hypothesis
import pytest

DEVICE = os.environ.get("GARAGE_BATCHES_TEST_DEVICE", "cpu")
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported

hypothesis.settings.register_profile(
    "quick", derandomize=True, max_examples=40, deadline=None, database=None
)
hypothesis.settings.register_profile("thorough", max_examples=2000, deadline=None)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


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
    """Where tensor tests run. `make test-gpu` sets this to cuda."""
    return torch.empty(0, device=DEVICE).device
