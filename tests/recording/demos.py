"""Demonstrations whose every value follows from their number and their step."""

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb

SHAPE = (48, 64, 3)
FORMATS = ("dataset", "lerobot")


def spec_of(shape=SHAPE, cameras=("top",)):
    seen = {f"images.{name}": spaces.Box(0, 255, shape, np.uint8) for name in cameras}
    seen["state"] = spaces.Box(-np.inf, np.inf, (2,))
    return gb.EnvSpec(spaces.Dict(seen), spaces.Box(-np.inf, np.inf, (2,)))


SPEC = spec_of()


def open_writer(folder, format, spec=SPEC, **options):
    if format == "lerobot":
        for module in ("pyarrow", "av", "PIL"):
            pytest.importorskip(module)
        options["metadata"] = {"fps": 10, **options.get("metadata", {})}
    elif options.get("compression"):
        pytest.importorskip("simplejpeg")
    return gb.DatasetWriter(folder, spec, format=format, **options)


def observation(demo, step, spec=SPEC):
    """A frame's brightness says its step, and its faint noise is kept only by an exact codec."""
    rng = np.random.default_rng([demo, step])
    seen = {
        key: rng.integers(0, 3, space.shape, np.uint8) + np.uint8(20 + 10 * (step % 22))
        for key, space in spec.observation_space.items()
        if key != "state"
    }
    return seen | {"state": np.array([demo, step], np.float32)}


def step(demo, t, spec=SPEC, *, terminated=False, truncated=False):
    """The arguments of `add`."""
    action = np.array([demo, -t], np.float32)
    return action, observation(demo, t + 1, spec), t / 2, terminated, truncated


def record(writer, demo, length, ending="terminated", infos=None):
    """`ending` is a flag, "cut", or "open"."""
    spec = writer.env_spec
    writer.start(observation(demo, 0, spec), episode_infos={"task": f"Task {demo % 2}."})
    for t in range(length):
        flags = {ending: True} if t == length - 1 and ending in ("terminated", "truncated") else {}
        writer.add(*step(demo, t, spec, **flags), infos)
    if ending == "cut":
        writer.end()


def assert_holds(runs, lengths, *, exact=True):
    """`lengths` is by demonstration, in order."""
    assert runs.lengths.tolist() == [*lengths.values()]
    rows = [(demo, t) for demo, length in lengths.items() for t in range(length)]
    assert runs.actions.tolist() == [[demo, -t] for demo, t in rows]
    assert runs.rewards.tolist() == [t / 2 for _, t in rows]
    assert runs.episode_infos_by_episode["task"].tolist() == [f"Task {x % 2}." for x in lengths]
    for found, places in ((runs.observations, rows), (runs.last_observations, lengths.items())):
        for key, x in found.items():
            wanted = np.stack([observation(*place, runs.env_spec)[key] for place in places])
            if exact or key == "state":
                np.testing.assert_array_equal(x, wanted)
            else:
                assert abs(x.astype(float) - wanted).mean((1, 2, 3)).max() < 3
