"""Mixtures, draws and normalizers, each against the plainest way to do the same work.

Transitions and windows come from 1,000,000 steps with 17 observation and 6 action floats.

- Mixture: 256 items, half from each of two samplers over half of the episodes, against 256 from
  one sampler over all of them. Windows have 20 steps of every field.
- Draw: `draw(256)` against `sample(256)`.
- By key: fitting a 2-entry state that is stored beside 64 x 64 images, in a `Dataset` of 20,000
  steps, against fitting a `Dataset` that holds only the state.
- Quantiles: the peak memory of a fit to a `Dataset` of 2,000,000 steps against one of 200,000,
  and against `np.quantile` on the same array, and the time against that too.
"""

import tempfile
from pathlib import Path

import numpy as np
from gymnasium import spaces

import garage_batches as gb
from benchmarks.harness import Row, episode_arguments, peak_bytes, race, report


def sampling_rows(name, make, episodes):
    whole = make(episodes)
    mixture = gb.Mixture([make(episodes[:500]), make(episodes[500:])], [1, 1], seed=0)

    def sample():
        return whole.sample(256)

    yield race(f"256 {name}, mixed", lambda: mixture.sample(256), "one sampler", sample, 1.5)
    yield race(f"256 {name}, by `draw`", lambda: whole.draw(256), "`sample`", sample, 1.2)


def stored(folder, arguments):
    gb.save(gb.EpisodeBatch(**arguments), folder)
    return gb.Dataset(folder)


def with_members(arguments, **members):
    """The same episodes, with zeros of these spaces for observations, and a state that varies."""
    space = spaces.Dict(state=spaces.Box(-np.inf, np.inf, (2,)), **members)
    changes = {"env_spec": gb.EnvSpec(space, arguments["env_spec"].action_space)}
    for name in ("observations", "last_observations"):
        x = arguments[name]
        zeros = {key: np.zeros((len(x), *s.shape), s.dtype) for key, s in members.items()}
        changes[name] = {"state": x[:, :2].copy(), **zeros}
    return arguments | changes


def key_rows(folder):
    arguments, image = episode_arguments((100,) * 200), spaces.Box(0, 255, (64, 64, 3), np.uint8)
    with (
        stored(folder / "both", with_members(arguments, image=image)) as both,
        stored(folder / "state", with_members(arguments)) as alone,
    ):
        yield race(
            "fit a state beside images",
            lambda: gb.Normalizer.fit(both, keys=["state"]),
            "the state alone",
            lambda: gb.Normalizer.fit(alone),
            1.1,
        )


def quantile_rows(folder):
    arguments = episode_arguments((1000,) * 2000)
    with (
        stored(folder / "large", arguments) as large,
        stored(folder / "small", episode_arguments((1000,) * 200)) as small,
    ):

        def fit(dataset=large):
            return gb.Normalizer.fit(dataset, method="quantile")

        def peer():
            return np.quantile(arguments["observations"], [0.01, 0.99], axis=0)

        work, peak = "quantiles of 2,000,000 steps", peak_bytes(fit)
        tenth = peak_bytes(lambda: fit(small))
        yield Row(f"{work}, memory", peak, "a tenth of the steps", tenth, 1.1, "B")
        yield Row(f"{work}, memory", peak, "`np.quantile`", peak_bytes(peer), None, "B")
        yield race(work, fit, "`np.quantile` in memory", peer, None, rounds=2)


def run():
    episodes = gb.EpisodeBatch(**episode_arguments())
    yield from sampling_rows("transitions", lambda x: gb.TransitionSampler(x, seed=0), episodes)
    yield from sampling_rows("windows", lambda x: gb.WindowSampler(x, 20, seed=0), episodes)
    with tempfile.TemporaryDirectory() as folder:
        yield from key_rows(Path(folder))
        yield from quantile_rows(Path(folder))


if __name__ == "__main__":
    report(run())
