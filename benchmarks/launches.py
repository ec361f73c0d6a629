"""What `gae` does on the host around the Triton kernel. Launches are caught, so no GPU is needed.

A small torch operation is the sum of two tensors of 32 floats. Compilations are counted by asking
Triton's own binder how it would specialise each launch's arguments.
"""

import collections
import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from gymnasium import spaces
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

import garage_batches as gb
from benchmarks.harness import Row, race
from benchmarks.rollouts import CONSTANTS, rollout
from garage_batches.targets import backends
from garage_batches.targets.backends import triton as triton_backend

LENGTHS = [*range(1, 41), *range(48, 60 * 130, 130)]
OPTIONS = CONSTANTS | {"backend": "triton"}


@contextlib.contextmanager
def catching(launch):
    """Call `launch(kernel, *args, **kwargs)` in place of each launch, on any device."""
    with contextlib.ExitStack() as stack:
        knobs = SimpleNamespace(runtime=SimpleNamespace(interpret=True))  # lets CPU tensors in
        stack.enter_context(
            mock.patch.object(triton_backend, "triton", SimpleNamespace(knobs=knobs))
        )
        for name in ("time_last_kernel", "time_major_kernel"):
            kernel = getattr(triton_backend, name)
            if not isinstance(kernel, JITFunction):  # it is interpreted
                kernel = JITFunction(kernel.fn, **kernel.kwargs)
            by_grid = collections.defaultdict(lambda k=kernel: functools.partial(launch, k))
            stack.enter_context(mock.patch.object(triton_backend, name, by_grid))
        yield


@contextlib.contextmanager
def specialisations():
    """A dict whose values are each distinct kernel and specialisation that the block launches."""
    found, backend = {}, make_backend(GPUTarget("cuda", 90, 32))

    def launch(kernel, *args, **kwargs):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        arguments = tuple(bind(*args, **kwargs)[1])
        found[id(kernel), arguments] = kernel, arguments

    with catching(launch):
        yield found


def compilations(calls):
    """How many compilations the calls need, with those of the default back end's own check."""
    with specialisations() as found, mock.patch.object(torch.testing, "assert_close"):
        assert backends.triton_is_trusted.__wrapped__(torch.device("cpu"), torch.float32, False)
        for call in calls:
            call()
    return len(found)


def episode_calls():
    """A call of `gae` for each of 100 episodes, which are slices of one batch."""
    steps = sum(LENGTHS)
    runs = gb.TrajectoryBatch(
        env_spec=gb.EnvSpec(spaces.Discrete(1), spaces.Discrete(1)),
        observations=np.zeros(steps, int),
        last_observations=np.zeros(len(LENGTHS), int),
        actions=np.zeros(steps, int),
        rewards=np.zeros(steps, np.float32),
        terminals=np.zeros(steps, bool),
        lengths=np.array(LENGTHS),
    ).to("cpu")
    return [functools.partial(gb.gae, x, x.rewards, last_values=[0], **OPTIONS) for x in runs]


def dispatched(function):
    """The names of the torch operations that a call dispatches."""
    names = []

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.append(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    with Log():
        function()
    return names


def host_rows(device):
    tensors = [torch.tensor(x, device=device) for x in rollout(4, 8)]
    gae = functools.partial(gb.functional.gae, *tensors, **OPTIONS)
    work, small = "GAE around the Triton launch", functools.partial(torch.add, *tensors[:2])
    with catching(lambda *_, **__: None):
        rows = [
            race(f"{work}: host time", gae, "a small torch operation", small, 25),
            Row(f"{work}: torch operations", len(dispatched(gae)), "one", 1, 25, ""),
        ]
    count = compilations(episode_calls())
    return [*rows, Row("GAE over 100 lengths: Triton compilations", count, "one", 1, 4, "")]
