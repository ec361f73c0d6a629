import numpy as np
import pytest

from garage_batches.core.arrays import to_host
from garage_batches.targets import backends


class BackEnd:
    """Calls an estimator on one back end, with the arrays where it works, and gives numpy."""

    def __init__(self, name, device):
        self.name, self.device = name, device

    def place(self, x):
        if self.device is None:
            return x
        if isinstance(x, np.ndarray):
            return pytest.importorskip("torch").tensor(x, device=self.device)
        return x.to(self.device) if hasattr(x, "to") else x

    def __call__(self, estimator, *args, **kwargs):
        args, kwargs = map(self.place, args), {k: self.place(x) for k, x in kwargs.items()}
        result = estimator(*args, **kwargs, backend=self.name)
        return (
            np.stack([to_host(x) for x in result]) if isinstance(result, tuple) else to_host(result)
        )


@pytest.fixture(params=["numba", "numpy", "torch", "triton", "traced"])
def on_backend(request, monkeypatch):
    """Each back end. The traced one gets plain tensors here, and tracers in test_tracing.py."""
    name = request.param
    if name == "traced":
        monkeypatch.setattr(backends, "is_traced", lambda _: True)
        name = "torch"
    pytest.importorskip(name)
    if name == "triton":
        request.getfixturevalue("triton_backend")
    return BackEnd(name, request.getfixturevalue("device") if name in ("torch", "triton") else None)


@pytest.fixture
def triton_backend(device, monkeypatch):
    """The Triton module, with small tiles for the interpreter, which scans one entry at a time."""
    module = pytest.importorskip("garage_batches.targets.backends.triton", exc_type=ImportError)
    if module.triton.knobs.runtime.interpret:
        monkeypatch.setattr(module, "TILE", 64)
    return module
