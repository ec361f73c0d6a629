"""What the stand-in claims about CUDA. On a GPU, the same tests hold it to the real thing."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")


@pytest.fixture
def x(device):
    if device.type != "cuda":
        pytest.skip("needs CUDA or the stand-in")
    return torch.arange(4.0, device=device)


def test_operations_give_real_values_and_views_share_them(x, device):
    x[1:3].mul_(10)
    x[torch.tensor([0], device=device)] = torch.tensor([5.0], device=device)
    assert (x + torch.tensor(1.0)).tolist() == [6, 11, 21, 4]
    assert (x.device, x.is_cuda, x.cpu().device.type) == (device, True, "cpu")
    assert x.unsqueeze_(0).shape == (1, 4)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(4),
        lambda x: torch.cat([x, torch.ones(4)]),
        lambda x: torch.tensor(1.0).add_(x[0]),
        lambda x: torch.ones(4)[x.long()],
        lambda x: x.index_put_((x.long(),), torch.ones(4)),
        lambda x: x.numpy(),
        np.asarray,
    ],
)
def test_the_host_and_the_device_do_not_mix(x, mistake):
    with pytest.raises((RuntimeError, TypeError)):
        mistake(x)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    ("count", "work"),
    [
        (0, lambda x: torch.where(x > 1, x, 0)[x.long()].sum()),
        (0, lambda x: torch.ones(4).to(x.device, non_blocking=True)),
        (0, lambda x: x.copy_(torch.ones(4).pin_memory(), non_blocking=True)),
        (0, lambda x: x.__setitem__(x > 1, 0)),
        (1, lambda x: torch.ones(4).to(x.device)),
        (1, lambda x: torch.tensor([1, 2], device=x.device)),
        (1, lambda x: x.cpu()),
        (1, lambda x: x.tolist()),
        (1, lambda x: x.numpy(force=True)),
        (1, lambda x: bool(x.any())),
        (1, lambda x: x.nonzero()),
        (1, lambda x: x[x > 1]),
        (1, lambda x: x[torch.tensor([0, 1])]),
        (2, lambda x: x[0].item() + x[1].item()),
    ],
)
def test_waits_are_counted(x, waits, count, work, inference):
    with torch.inference_mode(inference), waits() as waited:
        work(x)
    assert len(waited) == count


def test_what_is_made_under_inference_mode_cannot_be_written_outside_it(x):
    with torch.inference_mode():
        made, view = x + 1, x[:2]
    view.zero_()
    with pytest.raises(RuntimeError, match="inference tensor"):
        made.zero_()


def test_pinned_memory_is_told_from_pageable(x):
    assert torch.empty(3, pin_memory=True)[1:].is_pinned()
    assert torch.ones(3).pin_memory().is_pinned()
    assert not torch.ones(3).is_pinned()


def test_a_device_may_lack_float64(device_without_float64):
    x = torch.ones(2, device=device_without_float64)
    assert (x + x).tolist() == [2, 2]
    with pytest.raises(TypeError, match="float64"):
        x.double()
    with pytest.raises(TypeError, match="float64"):
        torch.tensor(np.ones(2), device=device_without_float64)
