"""Data sets join only if their metadata gives their numbers one meaning."""

import itertools
import pickle

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.core.conventions import conventions_in, require_agreement


def named(names, key="action", **others):
    return {"features": {key: {"dtype": "float32", "shape": [2], "names": names}, **others}}


@pytest.fixture
def dataset(tmp_path):
    rows = np.arange(6, dtype=np.float32).reshape(3, 2)
    runs = gb.read(
        {
            "observations": {"state": rows, "force": rows},
            "next_observations": {"state": rows + 2, "force": rows + 2},
            "actions": rows,
            "rewards": np.ones(3),
            "terminals": np.array([False, False, True]),
            "timeouts": np.zeros(3, bool),
        }
    )
    paths = (tmp_path / str(number) for number in itertools.count())

    def make(metadata):
        gb.save(runs, path := next(paths), metadata=metadata)
        return gb.Dataset(path)

    return make


ARM = named(["elbow", "grip"])


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (ARM, named(["grip", "elbow"]), r"\['action'\]\['names'\].*in data set 1.*another order"),
        (ARM, named({"motors": ["grip", "elbow"]}), "another order"),
        (ARM, named({"elbow": 1, "grip": 0}), "another order"),
        (ARM, named(["elbow", "wrist"]), r"'wrist'.*with_metadata\(features="),
        ({"fps": 10}, {"fps": 50}, r"is 10 in data set 0, but 50.*with_metadata\(fps="),
    ],
)
def test_contradictions_are_refused_and_the_advice_settles_them(dataset, a, b, message):
    with pytest.raises(gb.BatchError, match=message):
        gb.Dataset.concatenate(dataset(a), dataset(b))
    joined = gb.Dataset.concatenate(dataset(a), dataset(b).with_metadata(**a))
    assert (len(joined), joined.metadata) == (2, a)
    assert pickle.loads(pickle.dumps(joined)).metadata == a


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ({"fps": 10}, {"fps": 10.0}),
        ({"fps": 10} | ARM, {}),
        (ARM, named(None)),
        (ARM, named({"motors": ["elbow", "grip"]})),
        (ARM, {"features": ["action"], "fps": "fast"}),
    ],
)
def test_other_spellings_and_silence_are_no_contradiction(dataset, a, b):
    assert len(gb.Dataset.concatenate(dataset(a), dataset(b))) == 2


def test_names_survive_a_join_of_cameras_that_are_described_otherwise(dataset):
    a, b = (
        dataset(named(["elbow", "grip"], top={"dtype": "video", "names": ["h", "w", last]}))
        for last in ("channel", "channels")
    )
    assert gb.Dataset.concatenate(a, b).metadata == named(["elbow", "grip"], top={"dtype": "video"})


def test_a_silent_set_in_between_hides_nothing(dataset):
    joined = gb.Dataset.concatenate(dataset({"fps": 10}), dataset({})).select([1, 0])
    assert joined.metadata == {}
    with pytest.raises(gb.BatchError, match="fps"):
        gb.Dataset.concatenate(joined, dataset({"fps": 50}))


def test_an_observation_that_was_left_out_does_not_count(dataset):
    a, b = (dataset(named(list(names), "observation.force")) for names in ("xy", "yx"))
    assert len(gb.Dataset.concatenate(*(x.select(observations=["state"]) for x in (a, b)))) == 2
    with pytest.raises(gb.BatchError, match="another order"):
        gb.Dataset.concatenate(*(x.select(observations=["force"]) for x in (a, b)))


def test_sources_that_are_only_mixed_need_agree_only_on_the_order():
    stated = [named(list(names)) | {"fps": fps} for fps, names in enumerate(["ab", "cd", "dc"])]
    parts = list(map(conventions_in, stated))
    require_agreement(parts[:2], "sampler", only_order=True)
    with pytest.raises(gb.BatchError, match=r"in sampler 1, but .* in sampler 2"):
        require_agreement(parts, "sampler", only_order=True)
