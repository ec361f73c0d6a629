"""What each fixture of 0.2.0 holds, built from literals through the public API alone.

`python -m tests.released.examples_0_2_0 FOLDER` wrote them, with that release. It is never run
again: a new release gets a new folder.
"""

import json
import os
import pickle
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from gymnasium import spaces

import garage_batches as gb
from tests.released import examples
from tests.released.examples import FIRST, FLAT_SPEC, MID, TERMINAL, TIMEOUT, seen, trajectories

MISSING = "last_observation_missing"
CAMERA = spaces.Box(0, 255, (16, 16, 3), np.uint8)
ROBOT_SPEC = gb.EnvSpec(
    spaces.Dict([("images.top", CAMERA), ("state", examples.LINE)]), spaces.Box(-9, 9, (1,))
)
METADATA = {"fps": 10, "robot_type": "arm", "policy": {"gains": [0, 1.5]}}
SEEDS = {"episode_seeds": [7, None, 9, 10]}
METHODS = ("standard", "minmax", "quantile")
MTIME = 1_700_000_000
"""A pickled Dataset of another format knows its file by the time of its last change."""


def filmed(numbers):
    """Each frame is one grey, of five times its number."""
    grey = np.uint8(numbers)[:, None, None, None] * np.uint8(5)
    return {"images.top": grey + np.zeros(CAMERA.shape, np.uint8), "state": seen(numbers, False)}


def four_runs(missing, camera=False):
    """Runs that terminate, time out, are cut, and time out. The first three may lack a final."""
    observe = filmed if camera else lambda numbers: seen(numbers, False)
    actions = np.arange(9) % 3 - 1
    return gb.TrajectoryBatch.from_arrays(
        env_spec=ROBOT_SPEC if camera else FLAT_SPEC,
        observations=observe([1, 2, 11, 12, 13, 21, 22, 31, 32]),
        last_observations=observe([2, 13, 22, 33] if missing else [3, 14, 23, 33]),
        actions=np.float32(actions[:, None]) if camera else actions,
        rewards=np.arange(9, dtype=np.float32),
        step_types=[FIRST, TERMINAL, FIRST, MID, TIMEOUT, FIRST, MID, FIRST, TIMEOUT],
        lengths=[2, 3, 2, 2],
        env_infos={"cost": np.arange(9.0) / 2},
        agent_infos={"value": np.arange(9, dtype=np.float32) + 100},
        episode_infos={"level": [4, 5, 6, 7]}
        | ({"task": np.array(["wipe", "pick", "wipe", "pour"])} if camera else {})
        | ({MISSING: [True, True, True, False]} if missing else {}),
    )


def folders():
    """Each folder of our own format: its batch, and the arguments of `save`."""
    return {
        "zstd": (four_runs(False, True), {"compression": "zstd", "metadata": METADATA | SEEDS}),
        "jpeg": (four_runs(True, True), {"compression": "jpeg"}),
        "missing": (four_runs(True), {"metadata": METADATA | SEEDS}),
        "missing_terminated": (four_runs(True)[[0, 3]].to_episodes(), {}),
        "segment": (examples.segment(), {"metadata": METADATA}),
        "time_steps": (gb.n_step(trajectories(), 2, gamma=0.5), {}),
    }


def exports():
    """Each export: its format, and its batch. All were given `METADATA`."""
    return {
        "minari": ("minari", trajectories()),
        "minari_missing": ("minari", four_runs(True, True)),
        "d4rl.hdf5": ("d4rl", trajectories(False)),
        "d4rl_missing.hdf5": ("d4rl", four_runs(True)),
        "steps.parquet": ("parquet", trajectories()),
        "steps_missing.parquet": ("parquet", four_runs(True)),
        "lerobot": ("lerobot", four_runs(False, True)),
        "lerobot_missing": ("lerobot", four_runs(True, True)),
    }


def write_guessed(folder):
    """Copies of a table that has only `done`, and no rewards. Its last row has no flag."""
    table = {"obs": np.float32([0, 1, 10, 11, 20, 21]), "action": [0, 1] * 3}
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(Path(scratch, "table.npz"), **table, done=np.bool_([0, 1, 0, 1, 0, 0]))
        with gb.Dataset(Path(scratch, "table.npz"), columns={"rewards": None}) as source:
            gb.save(source, folder / "guessed")
            for format in ("minari", "d4rl", "parquet", "lerobot"):
                gb.write(source, folder / f"guessed_{format}", format=format, metadata={"fps": 10})


def vector_step(buffer, t):
    """Environment 0 terminates at 2 and is reset at 3. Environment 1 times out at 4."""
    ends = [t == 2, False], [False, t == 4]
    infos = {"t": np.array([t, t])}
    buffer.add(np.float32([[t], [-t]]), filmed([t, 20 + t]), [t != 3, t != 5], *ends, infos)


def buffers():
    """One that has wrapped round and has an open run, two of two environments, and one of runs."""
    single = gb.TrajectoryBuffer(FLAT_SPEC, 6)
    for first, stop in ((1, 5), (11, 14)):
        single.start(seen(first, False))
        for x in range(first + 1, stop):
            single.add(x % 3 - 1, seen(x, False), float(x), x == 4, False, {"cost": x / 2})
    made = {"single": single}
    for name, compression in {"vector": None, "compressed": "zstd"}.items():
        made[name] = gb.TrajectoryBuffer(
            ROBOT_SPEC, 32, num_envs=2, autoreset_mode="NextStep", compression=compression
        )
        made[name].start(filmed([0, 20]))
        for t in range(1, 5):
            vector_step(made[name], t)
    made["compressed"].extend(four_runs(False, True)[:2])
    made["extended"] = gb.TrajectoryBuffer(FLAT_SPEC, 16)
    made["extended"].extend(four_runs(True))
    return made


def views(folder):
    """Each pickled Dataset, over the fixtures in `folder`."""
    dataset = gb.Dataset(folder / "missing")
    return {
        "dataset": dataset,
        "selected": dataset.select([3, 0, 1]),
        "edited": dataset.with_rewards(np.ones(9, np.float32))
        .with_agent_infos(value=np.arange(9))
        .with_episode_infos(level=[0, 1, 2, 3]),
        "joined": gb.Dataset.concatenate(dataset.select(slice(1, 3)), dataset),
        "states": gb.Dataset(folder / "zstd").select(observations=["state"]),
        "foreign": gb.Dataset(folder / "steps.parquet"),
        "dataset_sampler": gb.TransitionSampler(dataset, seed=0),
    }


def mixture():
    members = [gb.TransitionSampler(x) for x in (trajectories(False), four_runs(False))]
    return gb.Mixture(members, [1, 3], seed=7)


def samplers():
    """Those that pickle."""
    offsets = {"observations": [-1, 0], "rewards": range(3)}
    return {name: x for name, (x, _) in examples.samplers().items() if name != "replay"} | {
        "missing": gb.TransitionSampler(four_runs(True), seed=8),
        "by_key": gb.WindowSampler(four_runs(True), offsets=offsets, padding="repeat", seed=9),
        "mixture": mixture(),
    }


def prioritized(source=None):
    return gb.Prioritized(gb.TransitionSampler(source or trajectories()), alpha=1.0, seed=10)


def prioritize(sampler):
    """Give each step its reward as its priority."""
    draw = sampler.draw(200)
    sampler.update(draw.ids, draw.batch.rewards)
    return sampler


def normalizers():
    runs = trajectories()
    return {method: gb.Normalizer.fit(runs, method=method) for method in METHODS} | {
        "keys": gb.Normalizer.fit(four_runs(False, True), keys=["state"]),
        "actions": gb.Normalizer.fit(four_runs(False, True), "actions", method="minmax"),
    }


def batches():
    return examples.batches() | {
        "missing": four_runs(True),
        "windows": samplers()["padded"][:],
        "windows_by_key": samplers()["by_key"][:],
    }


def values():
    """Whatever compares by value, by the name of its pickle."""
    return examples.values() | batches()


def rewards(batches):
    return [x.rewards.tolist() for x in batches]


def states():
    """Each state dict, with the rewards of what came next."""
    made = samplers() | {
        "prioritized": prioritize(prioritized()),
        "prioritized_buffer": prioritize(prioritized(buffers()["single"])),
        "prioritized_mixture": gb.Mixture([prioritize(prioritized())], [1], seed=11),
    }
    found = {}
    for name, sampler in made.items():
        sampler.sample(3)
        found[name] = {"state": sampler.state_dict(), "next": sampler.sample(8).rewards.tolist()}
    buffer = examples.replay_buffer()
    buffer.sample_timesteps(3)
    found["replay"] = {"state": buffer.state_dict()}
    found["replay"]["next"] = buffer.sample_timesteps(8).rewards.tolist()
    return found | loader_states()


def loader(**ranks):
    from garage_batches.torch import BatchDataset

    return BatchDataset(gb.TransitionSampler(trajectories(), seed=6), 2, **ranks)


def resumed_loader():
    (dataset := loader()).set_epoch(2, start_batch=1)
    return dataset


def loader_states():
    """After the first batch of epoch 2: of one process, of two ranks, and of torchdata's loader."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    found = {}
    for name, dataset in {
        "loader": loader(),
        "loader_0": loader(rank=0, world_size=2),
        "loader_1": loader(rank=1, world_size=2),
    }.items():
        dataset.set_epoch(2, start_batch=1)
        found[name] = {"state": dataset.state_dict(), "next": rewards(dataset)}
    stateful = StatefulDataLoader(loader(), batch_size=None)
    stateful.dataset.set_epoch(2)
    next(epoch := iter(stateful))
    found["stateful"] = {"state": stateful.state_dict(), "next": rewards(epoch)}
    return found


def write(folder):
    folder.mkdir()
    with warnings.catch_warnings(action="ignore"):  # of guesses, cuts, stand-ins and lossy video
        for name, (batch, arguments) in folders().items():
            gb.save(batch, folder / name, **arguments)
        for name, (format, batch) in exports().items():
            gb.write(batch, folder / name, format=format, metadata=METADATA)
        write_guessed(folder)
    for name, buffer in buffers().items():
        buffer.save(folder / f"buffer_{name}")
    for name, normalizer in normalizers().items():
        (folder / f"normalizer_{name}.json").write_text(normalizer.to_json())
    (folder / "states.json").write_text(json.dumps(states()))
    pickles = {
        **values(),
        **{f"tensor_{name}": x.to("cpu") for name, x in batches().items()},
        **{f"sampler_{name}": x for name, x in samplers().items()},
        **{f"normalizer_{name}": x for name, x in normalizers().items()},
        **{f"replay_{adds}": examples.replay_buffer(adds) for adds in range(3)},
        "replay_tensors": examples.replay_buffer(device="cpu"),
        "loader": resumed_loader(),
        "draw": gb.TransitionSampler(trajectories(), weights=np.arange(9) == 4).draw(2),
    }
    (folder / "pickles").mkdir()
    for name, value in pickles.items():
        (folder / f"pickles/{name}.pickle").write_bytes(pickle.dumps(value))
    os.utime(folder / "steps.parquet", (MTIME, MTIME))
    for name, view in views(folder).items():
        # With a stand-in for the path, which would tie it to one machine.
        pickled = pickle.dumps(view, 0).replace(b"V%s/" % bytes(folder), b"VFOLDER/")
        (folder / f"pickles/{name}.pickle").write_bytes(pickled)
    for lock in folder.rglob(".garage_batches.lock"):
        lock.unlink()


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
