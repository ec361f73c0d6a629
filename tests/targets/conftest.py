import numpy as np
import pytest

from garage_batches.core.arrays import to_host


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


@pytest.fixture(params=["numba", "numpy", "torch", "triton"])
def on_backend(request):
    pytest.importorskip(request.param)
    uses_tensors = request.param in ("torch", "triton")
    return BackEnd(request.param, request.getfixturevalue("device") if uses_tensors else None)
