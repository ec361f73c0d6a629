import pickle

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import garage_batches as gb
from garage_batches import strategies as gbst
from garage_batches.audit.checks import Audit
from garage_batches.audit.findings import MAX_PLACES, Finding, Findings
from garage_batches.audit.statistics import Statistics
from tests.builders import MID, SCALAR_SPEC, TERMINAL, TIMEOUT, runs, two_episodes


def found(audit):
    """The episode and row of each place, by kind."""
    return {f.kind: f.places[:, :2].tolist() for f in audit.findings()}


def audit(batch):
    """The findings, which are the same if each run is audited apart."""
    whole = found(Audit.of(batch))
    assert found(Audit.merge(map(Audit.of, batch))) == whole
    return whole


def test_statistics_by_hand():
    batch = runs([[0, 1], [0, 1, 2, 3], [0, 1]], [TERMINAL, MID, TIMEOUT], [1, 1, 1, 1, np.inf])
    facts = Statistics.merge(map(Statistics.of, batch)).as_dict()
    assert (facts["episodes"], facts["steps"]) == (3, 5)
    assert facts["endings"] == {"terminated": 1, "timed_out": 1, "cut": 1}
    assert facts["return"] == {"mean": 2, "std": 1, "min": 1, "median": 2, "max": 3}
    assert Statistics.merge([]).as_dict()["length"] is None


def test_sound_episodes_have_no_findings():
    assert audit(two_episodes()) == {}


def test_every_repeat_of_an_episode_is_found():
    batch = two_episodes()[[0, 1, 1, 1]]
    assert audit(batch) == {"duplicate-episodes": [[2, 7], [3, 10]]}
    assert audit(batch.evolve(rewards=np.arange(13))) == {}


def test_terminations_at_one_length():
    seen = [[10 * i, 10 * i + 1, 10 * i + 2] for i in range(3)]
    assert audit(runs(seen, [TERMINAL] * 3)) == {
        "terminations-at-one-length": [[0, 1], [1, 3], [2, 5]]
    }
    assert audit(runs([*seen, range(4)], [TERMINAL] * 4)) == {}


@pytest.mark.parametrize("resumed", [4, 5])
def test_a_time_out_after_which_observations_carry_on(resumed):
    seen = [[0, 1, 2, 3, 4], [resumed, 6, 7], [0, 1, 2]]
    assert audit(runs(seen, [TIMEOUT] * 3)) == {"timeout-carries-on": [[0, 3]]}
    assert audit(runs(seen, [TERMINAL, TIMEOUT, TIMEOUT])) == {}


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "MountainCar-v0", "Acrobot-v1"])
def test_real_resets_are_not_taken_for_carrying_on(env_id):
    env = gymnasium.make(env_id, max_episode_steps=20)
    env.action_space.seed(1)
    batch = gb.Collector(env, lambda _: env.action_space.sample(), seed=0).episodes(40)
    assert "timeout-carries-on" not in audit(batch)


def test_extreme_values_and_lengths():
    spec = gb.EnvSpec(gymnasium.spaces.Box(0, 102, ()), SCALAR_SPEC.action_space, 3)
    with pytest.warns(gb.BoundsWarning):
        batch = two_episodes(rewards=[0, np.inf, 0, 0, 0, -np.inf, 0]).evolve(env_spec=spec)
    assert audit(batch) == {
        "out-of-bounds": [[1, 6]],
        "infinite": [[0, 1], [1, 5]],
        "longer-than-limit": [[0, 3]],
    }


@given(
    gbst.trajectory_batches(max_size=6, reward_shapes=gbst.reward_shapes()),
    st.integers(0, 6),
    st.integers(0, 6),
)
def test_parts_pickle_and_merge_in_any_grouping(batch, a, b):
    a, b = sorted((a, b))
    first, *rest = (
        pickle.loads(pickle.dumps(Audit.of(x))) for x in (batch[:a], batch[a:b], batch[b:])
    )
    merged, whole = Audit.merge([first, Audit.merge(rest)]), Audit.of(batch)
    ours, theirs = ({f.message: f.as_dict() for f in x.findings()} for x in (merged, whole))
    assert ours == theirs
    assert merged.statistics.as_dict() == whole.statistics.as_dict()


def test_places_beyond_the_limit_are_only_counted():
    finding = Finding("error", "nan", "NaN.", np.zeros((MAX_PLACES - 1, 3), np.int64))
    (merged,) = Findings([finding] * 3)
    assert (merged.count, len(merged.places)) == (3 * MAX_PLACES - 3, MAX_PLACES)


def test_findings_are_one_by_their_kind_field_and_path_whatever_their_words():
    at = np.zeros((1, 3), np.int64)
    findings = Findings(
        Finding("error", "lengths", message, at, "observations", path)
        for message, path in [("3 found.", ("a",)), ("3 found.", ("b",)), ("4 found.", ("a",))]
    )
    merged = [(f.path, f.message, f.count) for f in findings]
    assert merged == [(("a",), "3 found.", 2), (("b",), "3 found.", 1)]
