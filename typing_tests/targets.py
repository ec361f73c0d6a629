"""The estimators' types. Each ignore marks a mistake that a type checker must find."""

from typing import Any, assert_type

import jax
import numpy as np
import torch
from numpy.typing import NDArray

import garage_batches as gb
from garage_batches.testing import reference

Floats = NDArray[np.float32]


def on_batches(
    runs: gb.EpisodeBatch, segment: gb.SegmentBatch, values: Floats, tensor: torch.Tensor
) -> None:
    assert_type(gb.gae(runs, [1.0], gamma=0.9, gae_lambda=0.9), NDArray[Any])
    assert_type(gb.gae(segment, [[1.0]], gamma=1, gae_lambda=1, last_values=[0]), NDArray[Any])
    assert_type(gb.gae(runs, values, gamma=0.9, gae_lambda=0.9, last_values=tensor), Floats)
    assert_type(gb.td_errors(runs, tensor, gamma=0.9), torch.Tensor)
    assert_type(gb.lambda_returns(segment, tensor, gamma=1, td_lambda=1), torch.Tensor)
    assert_type(gb.bootstrapped_returns(runs, gamma=1, last_values=tensor), torch.Tensor)
    assert_type(gb.bootstrapped_returns(runs, gamma=1, last_values=None), NDArray[Any])
    assert_type(gb.vtrace(runs, [1.0], [0.0], gamma=1).advantages, NDArray[Any])
    assert_type(gb.returns_to_go(runs, gamma=1), NDArray[Any])
    assert_type(gb.returns_to_go(runs.to("cuda"), gamma=1), torch.Tensor)
    assert_type(gb.returns_to_go(segment.to("cuda"), gamma=1), torch.Tensor)
    gb.gae(runs, None, gamma=1, gae_lambda=1)  # type: ignore[arg-type]
    gb.gae(runs, values, gamma=1)  # type: ignore[call-arg]


def jax_values_beside_a_batch(runs: gb.EpisodeBatch, values: jax.Array) -> None:
    assert_type(gb.gae(runs, values, gamma=1, gae_lambda=1, last_values=values), NDArray[Any])


def lists_beside_a_tensor_batch(runs: gb.EpisodeBatch) -> None:
    assert_type(gb.gae(runs.to("cuda"), [1.0], gamma=1, gae_lambda=1), torch.Tensor)
    assert_type(gb.bootstrapped_returns(runs.to("cuda"), gamma=1, last_values=None), torch.Tensor)


def on_arrays(values: Floats, tensor: torch.Tensor, traced: jax.Array, flags: list[bool]) -> None:
    gae = gb.functional.gae
    assert_type(gae([1], [1.0], [0], flags, flags, gamma=1, gae_lambda=1), NDArray[Any])
    assert_type(gae(tensor, values, values, flags, flags, gamma=1, gae_lambda=1), Floats)
    assert_type(gae(values, tensor, tensor, tensor, tensor, gamma=1, gae_lambda=1), torch.Tensor)
    assert_type(gae(traced, traced, traced, traced, traced, gamma=1, gae_lambda=1), jax.Array)
    assert_type(gb.functional.returns_to_go([[1, 2]], [flags], [flags], gamma=1), NDArray[Any])
    targets, _ = gb.functional.vtrace(traced, traced, traced, flags, flags, traced, gamma=1)
    assert_type(targets, jax.Array)
    assert_type(gb.normalize_advantages([1.0, 2.0], valids=flags), NDArray[Any])
    assert_type(gb.normalize_advantages(tensor), torch.Tensor)
    assert_type(reference.returns_to_go(tensor, flags, flags, gamma=1), NDArray[np.float64])
    gae(values, values, values, None, flags, gamma=1, gae_lambda=1)  # type: ignore[arg-type]
    reference.returns_to_go(None, flags, flags, gamma=1)  # type: ignore[arg-type]
