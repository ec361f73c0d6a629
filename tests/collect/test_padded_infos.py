"""Infos whose shape changes from step to step."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import garage_batches as gb
from tests.builders import SCALAR_SPEC
from tests.collect.envs import MODES, Counter, constant, counters, lists

SEQUENCES = {
    "tokens": [[4], [4, 0, 2**62 + 1], [7, 8]],
    "contacts": [[], [[1, 2, 3]], [], [[4, 5, 6], [0.5, 0, 0]]],
    "both axes": [[[1], [2]], [[3, 4, 5]]],
    "words": [[], ["a"], ["bc", "def"], []],
    "text that ends in NUL": [["a"], ["b\0", "c"], ["d"]],
    "flags": [[True], [], [False, True]],
}
each_sequence = pytest.mark.parametrize("values", SEQUENCES.values(), ids=SEQUENCES)


def unpadded(infos, key="x"):
    pairs = zip(infos[key], infos[f"_{key}_shape"].tolist(), strict=True)
    return [row[tuple(map(slice, shape))].tolist() for row, shape in pairs]


def reporting(values):
    return Counter([len(values)], step_info=lambda count: {"x": values[(count - 1) % len(values)]})


def collected(values):
    return gb.Collector(reporting(values), lambda _: 0).episodes(1)


def test_a_key_is_padded_with_zeros_and_has_its_shapes_beside_it():
    infos = {1: {"x": [5]}, 2: {}, 3: {"x": [6, 0, 7]}}
    batch = gb.Collector(Counter([3], step_info=infos.get), lambda _: 0).episodes(1)
    assert lists(batch.env_infos) == {
        "x": [[5, 0, 0], [0, 0, 0], [6, 0, 7]],
        "_x_shape": [[1], [0], [3]],
        "_x": [True, False, True],
    }


@each_sequence
@pytest.mark.parametrize("start", [0, 511, 512])
def test_every_value_is_kept_sampled_and_saved(values, start, tmp_path):
    values = [values[0]] * start + values
    batch = collected(values).evolve()
    assert unpadded(batch.env_infos) == values
    gb.save(batch, tmp_path / "saved")
    assert gb.load(tmp_path / "saved") == batch
    steps = gb.TransitionSampler(gb.Dataset(tmp_path / "saved"), seed=0).sample(20)
    assert unpadded(steps.env_infos) == [values[int(t)] for t in steps.observations]


@pytest.mark.parametrize("mode", MODES)
def test_members_of_a_vector_environment_differ_in_shape(mode):
    def info(count):
        return {"sim": {"x": [count] * (count % 7)}}

    env = counters([2], [3], mode=mode, step_info=info, reset_info=info)
    recorder = gb.Recorder(env)
    steps = gb.Collector(recorder, constant(env)).segment(7).evolve().to_time_steps()
    counts = steps.next_observations.astype(int).tolist()
    assert unpadded(steps.env_infos["sim"]) == [info(n)["sim"]["x"] for n in counts]
    runs = gb.TrajectoryBatch.concatenate(recorder.drain(cut=True))
    firsts = [int(observations[0]) for observations in runs.observations_list]
    assert unpadded(runs.episode_infos_by_episode["sim"]) == [info(n)["sim"]["x"] for n in firsts]


def test_a_list_of_dicts_is_a_dict_of_padded_lists():
    hand, foot = {"body": "hand", "force": 0.5}, {"body": "foot", "force": 2.0}
    infos = collected([[hand], [foot, hand]]).env_infos["x"]
    assert unpadded(infos, "body") == [["hand"], ["foot", "hand"]]
    assert unpadded(infos, "force") == [[0.5], [2, 0.5]]


def test_a_collectors_later_batches_keep_the_greatest_shape():
    sizes = {1: 2, 11: 3, 21: 1}
    collector = gb.Collector(Counter([1], step_info=lambda n: {"x": [n] * sizes[n]}), lambda _: 0)
    _, *later = (collector.episodes(1) for _ in range(3))
    assert unpadded(gb.EpisodeBatch.concatenate(*later).env_infos) == [[11, 11, 11], [21]]


def test_tensors_are_padded_on_their_device(torch, device, waits):
    builder = gb.SegmentBuilder(SCALAR_SPEC, 2, 3, device=device)
    builder.start([0, 0])
    zeros = torch.zeros(2, dtype=torch.int64, device=device)
    for width in (2, 3, 1):
        tokens = torch.full((2, width), width, device=device)
        with waits() as waited:
            builder.add(zeros, zeros, zeros, zeros, zeros, agent_infos={"x": tokens})
        assert len(waited) == 1
    infos = builder.build().agent_infos
    assert infos["x"].device == infos["_x_shape"].device == device
    assert infos["x"][1].tolist() == [[2, 2, 0], [3, 3, 3], [1, 0, 0]]
    assert infos["_x_shape"][1].tolist() == [[2], [3], [1]]


@given(
    calls=st.lists(
        st.tuples(st.booleans(), st.lists(st.lists(st.integers(0, 9), max_size=4), min_size=1)),
        min_size=1,
        max_size=5,
    )
)
def test_a_buffer_holds_the_values_that_it_was_given_either_way(calls):
    buffer, values = gb.TrajectoryBuffer(SCALAR_SPEC, 12), []
    for whole, run in [(False, [[1], []]), *calls]:
        if whole:
            buffer.extend(collected(run))
        else:
            buffer.start(0)
            for value in run:
                buffer.add(0, 0, 0, False, False, {"x": value})
        values += run
        held = buffer.to_trajectories()
        assert unpadded(held.env_infos) == values[-held.num_steps :]
        assert set(held.env_infos) == {"x", "_x_shape"}


@each_sequence
def test_a_saved_buffer_goes_on_padding(values, tmp_path):
    buffer = gb.TrajectoryBuffer(SCALAR_SPEC, 20)
    buffer.extend(collected(values))
    buffer.save(tmp_path / "buffer")
    buffer = gb.TrajectoryBuffer.load(tmp_path / "buffer")
    buffer.start(0)
    buffer.add(0, 0, 0, False, False, {"x": values[1] * 3})
    assert unpadded(buffer.to_trajectories().env_infos) == [*values, values[1] * 3]


def test_a_buffer_marks_values_of_another_kind_that_it_is_extended_with():
    buffer = gb.TrajectoryBuffer(SCALAR_SPEC, 20)
    buffer.extend(collected([1]))
    with pytest.warns(gb.DataWarning, match="under 'x_text'"):
        buffer.extend(collected(["one"]))
    assert lists(buffer.to_trajectories().env_infos) == {
        "x": [1, 0],
        "_x": [True, False],
        "x_text": ["", "one"],
        "_x_text": [False, True],
    }


def concatenated(parts, folder):
    return gb.EpisodeBatch.concatenate(*parts).evolve()


def appended(parts, folder, flush=False):
    with gb.DatasetWriter(folder / "data", parts[0].env_spec) as writer:
        for part in parts:
            writer.append(part)
            if flush:
                writer.flush()
    dataset = gb.Dataset(folder / "data")
    assert gb.TransitionSampler(dataset)[:] == gb.TransitionSampler(gb.load(folder / "data"))[:]
    assert gb.EpisodeBatch.concatenate(*dataset.iter_shards()) == dataset[:]
    return dataset[:]


def flushed(parts, folder):
    return appended(parts, folder, flush=True)


def viewed(parts, folder):
    for i, part in enumerate(parts):
        gb.save(part, folder / str(i))
    return gb.Dataset.concatenate(*(gb.Dataset(folder / str(i)) for i in range(len(parts))))[:]


@each_sequence
@pytest.mark.parametrize("join", [concatenated, appended, flushed, viewed])
def test_batches_that_are_padded_differently_or_not_at_all_join(values, join, tmp_path):
    runs = [values, values[:1], [*values, values[1] * 3], values[1:2]]
    joined = join([collected(run) for run in runs], tmp_path)
    assert set(joined.env_infos) == {"x", "_x_shape"}
    assert unpadded(joined.env_infos) == [x for run in runs for x in run]


def test_a_replay_buffer_and_tensors_pad_further(device):
    runs = [[[1], [2, 3]], [[4]], [[5, 6, 7], []]]
    buffer = gb.ReplayBuffer(collected(runs[0]).env_spec, 9, seed=0)
    for run in runs:
        buffer.add(collected(run).to(device))
    drawn = unpadded(buffer.sample_timesteps(99).env_infos)
    assert set(map(tuple, drawn)) == {tuple(x) for run in runs for x in run}
