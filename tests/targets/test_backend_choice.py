"""Which back end runs, by name and by default. Devices and missing libraries are mocks."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.targets import backends
from garage_batches.targets.backends import arrays as array_backend


@pytest.mark.parametrize(
    ("backend", "solver", "library"),
    [
        ("numpy", "arrays", "numpy"),
        ("torch", "arrays", "torch"),
        ("numba", "numba", "numpy"),
        ("triton", "triton", "torch"),
        (None, "numba", "numpy"),
    ],
    ids=range(5),
)
def test_the_named_back_end_runs_on_its_own_kind_of_array(
    torch, monkeypatch, backend, solver, library
):
    calls = []

    def spy(name):
        return lambda p: calls.append((name, type(p.rewards).__module__)) or p.rewards

    monkeypatch.setattr(backends, "_load", spy)
    monkeypatch.setattr(backends, "_available", lambda _: True)
    monkeypatch.setattr(array_backend, "solve", spy("arrays"))
    for rewards in (np.ones(2), torch.ones(2)):
        gb.functional.returns_to_go(rewards, [0, 0], [0, 0], gamma=1, backend=backend)
    assert calls == [(solver, library)] * 2


@pytest.mark.parametrize(
    ("device", "true", "expected"),
    [
        (None, "numba triton", "numba"),
        (None, "triton", "numpy"),
        ("cpu", "numba triton", "numba"),
        ("cuda", "numba triton", "triton"),
        ("cuda", "numba", "torch"),
        ("mps", "numba triton", "torch"),
    ],
    ids=range(6),
)
def test_the_default_is_the_fastest_that_can_be_trusted(monkeypatch, device, true, expected):
    monkeypatch.setattr(backends, "is_tensor", lambda _: device is not None)
    monkeypatch.setattr(backends, "_available", lambda name: name in true)
    monkeypatch.setattr(backends, "triton_is_trusted", lambda *_: "triton" in true)
    rewards = SimpleNamespace(is_cpu=device == "cpu", is_cuda=device == "cuda", device=0, dtype=0)
    assert backends._fastest(SimpleNamespace(rewards=rewards, trace=0.9)) == expected


def test_a_back_end_is_available_if_it_imports(monkeypatch):
    monkeypatch.setattr(backends, "_load", backends._load.__wrapped__)
    assert backends._available.__wrapped__("arrays")
    assert not backends._available.__wrapped__("absent")


def test_a_missing_gpu_compiler_names_its_extra_and_stops_no_other_back_end(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ImportError, match="'triton' extra"):
        backends._load.__wrapped__("triton")
    assert backends._load.__wrapped__("arrays") is array_backend.solve


def test_a_missing_torch_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="'torch' extra"):
        gb.functional.returns_to_go([1], [0], [0], gamma=1, backend="torch")


def test_values_are_taken_for_finite_only_where_they_can_be_read(torch):
    assert array_backend._stays_finite(torch.zeros(1, 2, 1))
    assert not array_backend._stays_finite(torch.zeros(1, 2, 1, device="meta"))
