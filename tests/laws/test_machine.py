"""Random chains of operations, against a model made of plain lists."""

import copy
import importlib.util
import pickle

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import garage_batches as gb
from garage_batches import strategies as gbst
from tests.builders import assert_frozen
from tests.laws.model import flattened, half_as_many, is_whole, runs_of, transitions_of

pytestmark = pytest.mark.filterwarnings("ignore:None of the .* runs is a whole episode")


class Runs(RuleBasedStateMachine):
    @initialize(batch=gbst.trajectory_batches(infos=False, reward_shapes=gbst.reward_shapes()))
    def start(self, batch):
        self.batch, self.runs, self.tags = batch[:0], [], 0
        self.append(batch, runs_of(batch))

    def append(self, batch, runs):
        tags = self.tags + np.arange(batch.num_steps)
        tagged = batch.with_agent_infos(tag={"step": tags})
        for step in (step for run in runs for step in run["steps"]):
            step["agent_infos"], self.tags = {"tag": {"step": self.tags}}, self.tags + 1
        self.batch = gb.TrajectoryBatch.concatenate(self.batch, tagged)
        self.runs += runs

    @rule(data=st.data(), batches=st.sampled_from([gbst.episode_batches, gbst.segment_batches]))
    def add(self, data, batches):
        batch = data.draw(batches(self.batch.env_spec, min_size=1, max_size=2, infos=False))
        self.append(batch.to_trajectories(), runs_of(batch))

    @rule(data=st.data())
    def take_slice(self, data):
        key = data.draw(st.slices(len(self.runs)))
        self.batch, self.runs = self.batch[key], self.runs[key]

    @precondition(lambda self: self.runs)
    @rule(data=st.data(), by_splitting=st.booleans())
    def take_rows(self, data, by_splitting):
        size = len(self.runs)
        rows = data.draw(st.lists(st.integers(-size, size - 1), min_size=1, max_size=6))
        parts = self.batch.split()
        joined = gb.TrajectoryBatch.concatenate(*[parts[i] for i in rows])
        self.batch = joined if by_splitting else self.batch[rows]
        self.runs = [copy.deepcopy(self.runs[i]) for i in rows]

    @rule()
    def keep_long_runs(self):
        self.batch = self.batch[self.batch.lengths > 1]
        self.runs = [run for run in self.runs if len(run["steps"]) > 1]

    @rule()
    def keep_whole_episodes(self):
        self.batch = self.batch.to_episodes().to_trajectories()
        self.runs = [run for run in self.runs if is_whole(run)]

    @rule()
    def halve_rewards(self):
        self.batch = self.batch.evolve(rewards=self.batch.rewards.astype(float) / 2)
        for step in (step for run in self.runs for step in run["steps"]):
            step["rewards"] = np.divide(step["rewards"], 2).tolist()

    @rule(way=st.sampled_from(["pickle", "list", "torch"]))
    def round_trip(self, way):
        if way == "list" and self.runs:
            self.batch = gb.TrajectoryBatch.from_list(self.batch.env_spec, self.batch.to_list())
        elif way == "torch" and importlib.util.find_spec("torch"):
            from garage_batches.torch import to_numpy, to_torch

            self.batch = to_numpy(to_torch(self.batch))
        else:
            self.batch = pickle.loads(pickle.dumps(self.batch))

    @invariant()
    def agrees_with_the_model(self):
        assert runs_of(self.batch) == self.runs
        assert transitions_of(self.batch.to_time_steps()) == flattened(self.runs)
        totals = [np.sum([step["rewards"] for step in run["steps"]], 0) for run in self.runs]
        totals = np.reshape(totals, (-1, *self.batch.env_spec.reward_shape))
        np.testing.assert_allclose(self.batch.total_rewards, totals, atol=1e-9)
        assert_frozen(self.batch)


TestRuns = Runs.TestCase
TestRuns.settings = settings(half_as_many, stateful_step_count=12)
