"""Each unknown, through each carrier, to each consumer.

A result is either refused, or the same whichever way the truth lies.
"""

import copy
import functools
import pickle

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.core.arrays import to_host
from tests.unknown.sources import LINE, SOURCES, SPEC, truth

GAMMA = 0.5


def saved(runs, folder):
    gb.save(runs, folder / "saved")
    return folder / "saved"


def opened(runs, folder):
    return gb.Dataset(saved(runs, folder))


def known():
    """Other runs, of which everything is known."""
    runs = truth()
    shifted = {name: getattr(runs, name) + 100 for name in ("observations", "last_observations")}
    return runs.evolve(**shifted)


def exported(format, runs, folder):
    pytest.importorskip({"lerobot": "av", "parquet": "pyarrow"}.get(format, "h5py"))
    gb.write(runs, folder / format, format=format, metadata={"fps": 10})
    return gb.Dataset(folder / format)[:] if format == "parquet" else gb.read(folder / format)


def in_buffer(runs, _):
    buffer = gb.TrajectoryBuffer(SPEC, 50)
    buffer.extend(runs)
    return buffer


def reloaded_buffer(runs, folder):
    in_buffer(runs, folder).save(folder / "buffer")
    return gb.TrajectoryBuffer.load(folder / "buffer").to_trajectories()


def replayed(runs, _):
    buffer = gb.ReplayBuffer(SPEC, 50, seed=0)
    buffer.add(known(), fill_missing=True)
    buffer.add(runs, fill_missing=True)
    return pickle.loads(pickle.dumps(buffer)).sample_timesteps(300)


def mixed(make, runs, _):
    return gb.Mixture([make(known()), make(runs)], [1, 1], seed=0).sample(300)


def torch_mapped(batch):
    torch = pytest.importorskip("torch")
    from garage_batches.torch import to_numpy

    return to_numpy(torch.utils._pytree.tree_map(torch.clone, batch.to("cpu")))


def jitted(batch):
    jax = pytest.importorskip("jax")
    from garage_batches.jax import to_jax, to_numpy

    return to_numpy(jax.jit(lambda x: x)(to_jax(batch)))


def through_ray_rows(runs, _):
    pytest.importorskip("ray")
    from garage_batches.ray import rows

    return rows.to_batch(rows.to_table(runs))


def loaded(runs, _):
    torch = pytest.importorskip("torch")
    from garage_batches.torch import BatchDataset, to_numpy

    dataset = BatchDataset(gb.TransitionSampler(runs, seed=0), 4)
    return to_numpy(next(iter(torch.utils.data.DataLoader(dataset, batch_size=None))))


def appended(runs, folder):
    with gb.DatasetWriter(folder / "both", SPEC, shard_bytes=1) as writer:
        writer.append(known())
        writer.append(runs)
    return gb.Dataset(folder / "both")


def steps(runs):
    return runs.to_time_steps()


def windows(runs):
    return gb.WindowSampler(runs, 2, padding="repeat")


def unit():
    """A normalizer that changes nothing."""
    ones = np.float32([[-1], [1]] * 3)
    return gb.Normalizer.fit(known().evolve(observations=ones, last_observations=ones[:2]))


CARRIERS = {
    "itself": lambda runs, _: runs,
    "indexed": lambda runs, _: runs[np.arange(len(runs))][:],
    "split and joined": lambda runs, _: type(runs).concatenate(*runs.split()),
    "joined to known": lambda runs, _: type(runs).concatenate(known(), runs),
    "evolved": lambda runs, _: runs.evolve(episode_infos={"x": np.ones(len(runs))}, env_infos={}),
    "with infos": lambda runs, _: runs.with_agent_infos(x=np.ones(6)).with_episode_infos(),
    "lists": lambda runs, _: type(runs).from_list(SPEC, runs.to_trajectory_list()),
    "cropped": lambda runs, _: gb.crop(runs),
    "normalised": lambda runs, _: unit().apply(runs),
    "stacked": lambda runs, _: gb.FrameStack(1, axis=0).apply(runs),
    "held out": lambda runs, _: gb.train_val_split(runs, 1, seed=0)[1],
    "copied": lambda runs, _: copy.deepcopy(pickle.loads(pickle.dumps(runs))),
    "torch tree": lambda runs, _: torch_mapped(runs),
    "jit": lambda runs, _: jitted(runs),
    "ray rows": through_ray_rows,
    "loaded": lambda runs, folder: gb.load(saved(runs, folder)),
    "read": lambda runs, folder: gb.read(saved(runs, folder)),
    "dataset": opened,
    "dataset's runs": lambda *x: gb.TrajectoryBatch.concatenate(*opened(*x)),
    "dataset's items": lambda r, f: type(r).concatenate(
        *map(opened(r, f).__getitem__, range(len(r)))
    ),
    "view": lambda *x: opened(*x).select(slice(None)).with_agent_infos(x=np.ones(6)),
    "pickled view": lambda *x: pickle.loads(pickle.dumps(opened(*x).select())),
    "joined views": lambda r, f: gb.Dataset.concatenate(opened(known(), f / "a"), opened(r, f)),
    "saved view": lambda r, f: opened(opened(r, f).select(), f / "again"),
    "appended": appended,
    **{x: functools.partial(exported, x) for x in ("parquet", "d4rl", "minari", "lerobot")},
    "buffer": in_buffer,
    "saved buffer": reloaded_buffer,
    "steps": lambda runs, _: steps(runs),
    "minibatch": lambda runs, _: next(gb.minibatches(runs, 9, seed=0)),
    "joined steps": lambda runs, _: gb.TimeStepBatch.concatenate(
        steps(known()), steps(runs), fill_missing=True
    )[::-1],
    "evolved steps": lambda runs, _: unit().apply(steps(runs).evolve(env_infos={})),
    "step lists": lambda r, _: gb.TimeStepBatch.from_time_step_list(
        SPEC, steps(r).to_time_step_list()
    ),
    "pickled steps": lambda runs, _: pickle.loads(pickle.dumps(steps(runs))),
    "saved steps": lambda runs, folder: gb.load(saved(steps(runs), folder)),
    "steps in a tree": lambda runs, _: jitted(torch_mapped(steps(runs))),
    "replay": replayed,
    "loader": loaded,
    "priorities": lambda runs, _: gb.Prioritized(gb.TransitionSampler(runs), seed=0).sample(99),
    "live priorities": lambda *x: gb.Prioritized(gb.TransitionSampler(in_buffer(*x))).sample(300),
    "mixture": functools.partial(mixed, gb.TransitionSampler),
    "drawn episodes": lambda runs, _: gb.EpisodeSampler(runs, seed=0).sample(30),
    "live episodes": lambda *x: gb.Prioritized(gb.EpisodeSampler(in_buffer(*x)), seed=0).sample(30),
    "mixed episodes": functools.partial(mixed, gb.EpisodeSampler),
    "live mixture": functools.partial(mixed, lambda x: gb.TransitionSampler(in_buffer(x, None))),
    "windows": lambda runs, _: pickle.loads(pickle.dumps(windows(runs)[:]))[::-1],
    "joined windows": lambda runs, _: gb.WindowBatch.concatenate(
        windows(known())[:], unit().apply(windows(runs)[:]), fill_missing=True
    ),
    "mixed windows": functools.partial(mixed, windows),
    "windows in a tree": lambda runs, _: torch_mapped(windows(runs)[:]),
}
# What a carrier itself depends on, or has no way to leave unsaid.
ALL = {"endings", "rewards", "final_observations", "boundaries"}
CARRIER_NEEDS = {
    **{name: {"boundaries"} for name in CARRIERS if "windows" in name},
    **{name: {"boundaries"} for name in ("stacked", "parquet", "lerobot")},
    "d4rl": ALL - {"final_observations"},
    "minari": ALL,
}


def facts(seen, *results):
    """Each step's observation beside its results, as a set."""
    columns = [to_host(x).reshape(len(seen), -1) for x in (seen, *results)]
    return set(map(tuple, np.concatenate(columns, 1, dtype=float).tolist()))


def is_runs(x):
    return isinstance(x, (gb.RunBatch, gb.Dataset))


def has_runs(x):
    return is_runs(x) or isinstance(x, gb.TrajectoryBuffer)


def has_steps(x):
    return not isinstance(x, gb.WindowBatch)


def has_windows(x):
    return not isinstance(x, gb.TimeStepBatch)


def is_batch(x):
    return isinstance(x, gb.Batch)


def field(name):
    return lambda x: facts(x.observations, getattr(x, name))


def drawn(*names, **options):
    def consume(source):
        batch = gb.TransitionSampler(source, **options)[:]
        return facts(batch.observations, *(getattr(batch, name) for name in names))

    return consume


def in_windows(name):
    def consume(source):
        batch = source if isinstance(source, gb.WindowBatch) else windows(source)[:]
        valid = to_host(batch.valids[name])
        return facts(to_host(batch.observations)[valid], to_host(getattr(batch, name))[valid])

    return consume


def estimated(estimator, **options):
    def consume(source):
        runs = source[:]
        values = {"values": runs.observations[:, 0], "last_values": runs.last_observations[:, 0]}
        arguments = {name: values.get(name, x) for name, x in options.items()}
        result = estimator(source, gamma=GAMMA, **arguments)
        return facts(runs.observations, *(result if isinstance(result, tuple) else [result]))

    return consume


def n_step_targets(source):
    """A sum that stops early is right too, so a target is told by both of its observations."""
    found = set()
    for n_steps in (3, 2, 1):
        batch = gb.TransitionSampler(source, n_steps=n_steps, gamma=GAMMA)[:]
        found |= facts(batch.observations, batch.next_observations, batch.rewards, batch.discounts)
    return found


def in_rows(source):
    """The steps of rows that cross episodes, with their rewards and whether they end one."""
    rows = gb.SegmentSampler(source, 2)[:]
    return facts(rows.actions.ravel(), rows.rewards, rows.terminals, rows.timeouts)


def row_returns(source):
    rows = gb.SegmentSampler(source, 1)[:]
    returns = gb.bootstrapped_returns(rows, gamma=GAMMA, last_values=rows.last_observations)
    return facts(rows.actions, returns)


def totals(source):
    return facts(source.total_rewards)


BOTH = {"values": None, "last_values": None}
NEXT = "the next observations of transitions"
# By name: what it applies to, what it gives, and what it depends on.
CONSUMERS = {
    "actions": (is_batch, field("actions"), set()),
    "rewards": (is_batch, field("rewards"), {"rewards"}),
    "step_types": (is_batch, field("step_types"), {"endings"}),
    "terminals": (is_batch, field("terminals"), {"endings"}),
    "timeouts": (is_batch, field("timeouts"), {"endings"}),
    "next_observations": (is_batch, field("next_observations"), {"final_observations"}),
    "all rewards": (is_runs, lambda x: facts(x[:].observations, x.rewards), {"rewards"}),
    "total_rewards": (is_runs, totals, {"rewards", "boundaries"}),
    "step numbers": (is_runs, lambda x: facts(x[:].actions, gb.step_numbers(x)), {"boundaries"}),
    "padded": (is_runs, lambda x: facts(x[:].padded_actions), {"boundaries"}),
    "cloning": (has_steps, drawn("actions"), set()),
    "drawn rewards": (has_steps, drawn("rewards"), {"rewards"}),
    "drawn terminals": (has_steps, drawn("terminals"), {"endings"}),
    "drawn next": (has_steps, drawn("next_observations"), {NEXT}),
    "discounts": (has_steps, drawn("discounts", gamma=GAMMA), {"endings"}),
    "n-step": (has_runs, n_step_targets, {"endings", "rewards", "boundaries"}),
    "stacks": (has_runs, drawn("actions", frames=gb.FrameStack(2)), {"boundaries"}),
    "chunks": (has_windows, in_windows("actions"), {"boundaries"}),
    "window rewards": (has_windows, in_windows("rewards"), {"rewards", "boundaries"}),
    "window types": (has_windows, in_windows("step_types"), {"endings", "boundaries"}),
    "window next": (has_windows, in_windows("next_observations"), {"boundaries"}),
    "rows": (has_runs, in_rows, ALL - {"final_observations"}),
    "row returns": (has_runs, row_returns, ALL),
    "returns": (is_runs, estimated(gb.returns_to_go), {"rewards", "boundaries"}),
    "bootstrapped": (is_runs, estimated(gb.bootstrapped_returns, last_values=None), ALL),
    "td": (is_runs, estimated(gb.td_errors, **BOTH), ALL),
    "gae": (is_runs, estimated(gb.gae, **BOTH, gae_lambda=0.5), ALL),
    "lambda": (is_runs, estimated(gb.lambda_returns, **BOTH, td_lambda=0.5), ALL),
    "vtrace": (
        is_runs,
        lambda x: estimated(gb.vtrace, **BOTH, log_rhos=np.zeros(x.num_steps))(x),
        ALL,
    ),
}
# A single transition takes a doubtful flag as the file has it.
TAKE_FLAGS_AS_STORED = {"step_types", "terminals", "timeouts", "drawn terminals", "discounts"}


def expected_unknown(unknown, carrier, carried):
    if isinstance(carried, gb.TimeStepBatch):
        if "endings" not in unknown:  # the last steps are then no transitions
            unknown = unknown - {"final_observations"}
        if carrier == "step lists":  # single steps have no boundaries to leave out
            unknown = unknown - {"boundaries"}
    return unknown


@pytest.mark.filterwarnings("ignore:.*no cut runs", "ignore:No transition spans")
@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize("name", SOURCES)
def test_a_result_is_refused_or_is_the_same_for_every_truth(name, carrier, tmp_path):
    make, unknown, truths = SOURCES[name]
    source, carry = make(), CARRIERS[carrier]
    assert source.unknown == unknown
    if unknown & CARRIER_NEEDS.get(carrier, set()):
        with pytest.raises(gb.UnknownError):
            carry(source, tmp_path)
        assert not list(tmp_path.iterdir())
        return
    carried = carry(source, tmp_path)
    assert carried.unknown == expected_unknown(unknown, carrier, carried)
    assert repr(carried)
    references = [type(x).concatenate(known(), x) for x in truths()]
    lacking = carried.unknown | ({NEXT} if unknown >= {"endings", "final_observations"} else set())
    for consumer, (applies, consume, needs) in CONSUMERS.items():
        if not applies(carried):
            continue
        if needs & lacking:
            with pytest.raises(gb.UnknownError):
                consume(carried)
            continue
        found = consume(carried)
        assert found, consumer
        agreeing = [found <= consume(reference) for reference in references]
        as_stored = name == "ant maze" and consumer in TAKE_FLAGS_AS_STORED
        assert agreeing[0] if as_stored else all(agreeing), consumer


@pytest.mark.parametrize("name", SOURCES)
def test_a_device_neither_settles_an_unknown_nor_waits_to_refuse_it(name, device, waits):
    make, unknown, _ = SOURCES[name]
    runs, sampler = make().to(device), gb.TransitionSampler(make(), device=device)
    lacking = {"rewards": "rewards", "endings": "terminals", "boundaries": "total_rewards"}
    with waits() as waited:
        assert runs.unknown == runs.with_agent_infos(x=np.ones(6)).unknown == unknown
        for what in unknown:
            with pytest.raises(gb.UnknownError):
                getattr(runs, lacking.get(what, "next_observations"))
        sample = sampler.sample(4)
        assert sample.unknown == expected_unknown(unknown, "", sample)
    assert waited == []


@pytest.mark.parametrize("name", SOURCES)
def test_what_never_refuses(name, device):
    make, unknown, truths = SOURCES[name]
    runs = make()
    for batch in (runs, runs.to(device), steps(runs), steps(runs).to(device)):
        assert batch == batch[:] == type(batch).concatenate(*batch)
        assert len(batch[[0, 0]]) == 2
        for what in batch.unknown:
            assert what in repr(batch)
            assert what in batch.summary()
    assert runs.to(device)[:1].unknown == unknown
    assert all(runs != other for other in truths())


@pytest.mark.parametrize("name", SOURCES)
def test_a_selection_of_known_runs_is_known(name, tmp_path, device):
    both = gb.TrajectoryBatch.concatenate(known(), SOURCES[name][0]())
    dataset = opened(both, tmp_path)
    parts = both[:2], both[[0, 1]], dataset[:2], dataset.select([0, 1])[:], both.to(device)[:2]
    for part in parts:
        assert not part.unknown
        assert to_host(part.total_rewards).tolist() == [6, 15]
        assert to_host(part.next_observations)[to_host(part.timeouts), 0].tolist() == [103, 113]
    assert [bool(run.unknown) for run in both.split()] == [False] * 2 + [True] * (len(both) - 2)
    assert not dataset.select([1]).unknown
    assert not dataset[1].unknown


@pytest.mark.parametrize("carry", [lambda runs, _: runs, opened, in_buffer])
@pytest.mark.parametrize("name", SOURCES)
def test_complete_episodes_are_refused_if_a_run_may_be_cut(name, carry, tmp_path):
    source = carry(SOURCES[name][0](), tmp_path)
    if name in ("ids", "robot", "ant maze"):
        with pytest.raises(gb.UnknownError, match="complete=True"):
            gb.EpisodeSampler(source, complete=True)
    else:
        assert gb.EpisodeSampler(source, complete=True)[:].lengths.tolist() == [3, 3]


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("name", SOURCES)
def test_a_hindsight_goal_is_refused_or_was_achieved(name, is_live):
    make, unknown, _ = SOURCES[name]
    runs, keys = make(), ("achieved_goal", "desired_goal")
    runs = runs.evolve(
        env_spec=gb.EnvSpec(spaces.Dict(dict.fromkeys(keys, LINE)), LINE),
        observations=dict.fromkeys(keys, runs.observations),
        last_observations=dict.fromkeys(keys, runs.last_observations),
    )
    buffer, goals = gb.TrajectoryBuffer(runs.env_spec, 50), gb.Hindsight(lambda a, *_: a[:, 0], 1)

    def sample():
        sampler = gb.TransitionSampler(buffer if is_live else runs, goals=goals, seed=0)
        buffer.extend(runs)
        return sampler.sample(99)

    if unknown & {"endings", "boundaries"}:
        with pytest.raises(gb.UnknownError, match="A hindsight goal"):
            sample()
        return
    batch = sample()
    assert batch.unknown == unknown - {"final_observations"}
    achieved = {1, 2, 11, 12} | (set() if "final_observations" in unknown else {3, 13})
    assert set(batch.observations["desired_goal"][:, 0]) == achieved


def test_a_refusal_does_not_depend_on_the_rows_that_were_drawn():
    both = gb.TrajectoryBatch.concatenate(known(), SOURCES["robot"][0]())
    only_known = np.arange(12) < 6
    samples = [
        gb.TransitionSampler(both, weights=only_known).sample(4),
        next(gb.minibatches(both, 2, shuffle=False)),
        gb.Mixture([gb.TransitionSampler(x) for x in (known(), both)], [999, 1], seed=0).sample(1),
    ]
    for sample in samples:
        assert (sample.observations >= 100).all()
        assert sample.unknown == {"endings", "final_observations"}
