"""A sampler over a `TrajectoryBuffer` draws what plain lists say that it should."""

import shutil
import tempfile
import warnings

import attrs
import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import garage_batches as gb
from tests.builders import FIRST, MID, SCALAR_SPEC, TERMINAL, TIMEOUT, runs
from tests.collect.envs import DISABLED, MODES, SAME, seen

FRAMES, N_STEPS, GAMMA, BACK, AHEAD = 3, 3, 0.5, 1, 2


@attrs.define
class Run:
    """Every observation is a number of its own, and a step pays the one that it leads to."""

    lane: int
    from_reset: bool
    seen: list
    ending: int = MID
    lost: int = 0


class Lists:
    """Every run that there has been, and how many of its observations were overwritten."""

    def __init__(self, capacity):
        self.capacity, self.runs, self.slots, self.open = capacity, [], [], {}

    def step(self, lane, before, after, from_reset, ending):
        run = self.open.get(lane)
        if from_reset or run is None or run.lost == len(run.seen):
            run = Run(lane, from_reset, [before])
            self.runs.append(run)
            self.slots.append(run)
        run.seen.append(after)
        self.slots.append(run)
        run.ending, self.open[lane] = ending, run if ending == MID else None

    def overwrite(self):
        while len(self.slots) > self.capacity:
            self.slots.pop(0).lost += 1

    def held(self):
        return sorted((x for x in self.runs if len(x.seen) - x.lost > 1), key=lambda x: x.lane)

    def transitions(self):
        """By run and step held: those that there ever were, whose frames are all held."""
        items = {}
        for number, run in enumerate(self.held()):
            padded, last = [0] * (FRAMES - 1) + run.seen, len(run.seen) - 1
            whole = run.from_reset and not run.lost
            for t in range(0 if whole else run.lost + FRAMES - 1, last):
                stop = min(t + N_STEPS, last)
                total = sum(GAMMA**k * x for k, x in enumerate(run.seen[t + 1 : stop + 1]))
                discount = 0 if stop == last and run.ending == TERMINAL else GAMMA ** (stop - t)
                stacks = padded[t : t + FRAMES], padded[stop : stop + FRAMES]
                items[number, t - run.lost] = (*stacks, total, discount)
        return items

    def windows(self):
        return {
            (number, t - run.lost): (run.seen[t - BACK : t + 1], run.seen[t + 1 : t + AHEAD + 2])
            for number, run in enumerate(self.held())
            for t in range(run.lost + BACK, len(run.seen) - 1 - AHEAD)
        }


def transitions_in(batch):
    fields = batch.observations, batch.next_observations, batch.rewards, batch.discounts
    return list(zip(*(x.tolist() for x in fields), strict=True))


def windows_in(batch):
    return list(zip(batch.observations.tolist(), batch.next_observations.tolist(), strict=True))


def samplers_over(buffer):
    frames = gb.FrameStack(FRAMES)
    offsets = {"observations": range(-BACK, 1), "next_observations": range(AHEAD + 1)}
    plain = [
        gb.TransitionSampler(buffer, n_steps=N_STEPS, gamma=GAMMA, frames=frames, seed=0),
        gb.WindowSampler(buffer, offsets=offsets, seed=0),
    ]
    return plain + [gb.Prioritized(sampler, seed=0) for sampler in plain]


class Machine(RuleBasedStateMachine):
    @initialize(
        kind=st.sampled_from([(None, DISABLED), *((n, mode) for n in (1, 3) for mode in MODES)]),
        capacity=st.integers(9, 40),
        seed=st.integers(0, 99),
    )
    def make(self, kind, capacity, seed):
        (self.num_envs, self.mode), self.rng = kind, np.random.default_rng(seed)
        self.n, self.count, self.lists = self.num_envs or 1, 0, Lists(capacity)
        self.buffer = gb.TrajectoryBuffer(
            SCALAR_SPEC, capacity, num_envs=self.num_envs, autoreset_mode=self.mode
        )
        self.samplers = samplers_over(self.buffer)
        self.latest, self.fresh, self.over = np.zeros(self.n), *np.zeros((2, self.n), bool)
        self.reset(np.ones(self.n, bool), self.buffer)

    def numbers(self, count):
        self.count += count
        return np.arange(self.count - count + 1.0, self.count + 1)

    def given(self, x, target):
        return x[0] if self.num_envs is None and target is self.buffer else x

    def reset(self, mask, target):
        self.latest = np.where(mask, self.numbers(self.n), self.latest)
        self.fresh, self.over = self.fresh | mask, self.over & ~mask
        target.start(self.given(self.latest, target), mask=None if mask.all() else mask)

    def call(self, target, chance):
        after, luck = self.numbers(self.n), self.rng.random(self.n)
        ended = (luck < chance) & ~self.over
        terminated, infos = ended & (luck < chance / 2), {}
        for env in np.flatnonzero(~self.over):
            ending = TERMINAL if terminated[env] else TIMEOUT if ended[env] else MID
            self.lists.step(env, self.latest[env], after[env], self.fresh[env], ending)
        rewards, self.latest, self.fresh, self.over = after * ~self.over, after, self.over, ended
        if self.mode is SAME:
            infos = {"final_obs": after, "_final_obs": ended}
            self.latest = np.where(ended, self.numbers(self.n), after)
            self.fresh, self.over = ended, np.zeros(self.n, bool)
        values = np.zeros(self.n, int), self.latest, rewards, terminated, ended & ~terminated
        target.add(*(self.given(x, target) for x in values), infos)
        if self.mode is DISABLED and ended.any():
            self.reset(ended, target)

    @rule(calls=st.integers(1, 50), chance=st.sampled_from([0, 0.1, 0.3, 1]))
    def add(self, calls, chance):
        for _ in range(calls if calls > 30 else calls % 4 + 1):
            self.call(self.buffer, chance)

    @rule(calls=st.integers(1, 12), chance=st.sampled_from([0, 0.1]))
    def add_and_read_in_turn(self, calls, chance):
        for _ in range(calls):
            self.call(self.buffer, chance)
            self.lists.overwrite()
            assert len(self.buffer) == len(self.lists.held())

    @rule()
    def reset_some(self):
        if (mask := self.rng.random(self.n) < 0.6).any():
            self.reset(mask, self.buffer)

    @precondition(lambda self: not self.over.any())
    @rule(calls=st.integers(1, 8), chance=st.sampled_from([0, 0.3]))
    def extend_by_a_segment_of_the_same_environments(self, calls, chance):
        builder = gb.SegmentBuilder(SCALAR_SPEC, self.n, calls, autoreset_mode=self.mode)
        builder.start(self.latest)
        fresh = self.fresh.copy()
        for _ in range(calls):
            self.call(builder, chance)
        segment = builder.build()
        types = segment.step_types.copy()
        types[~fresh & (types[:, 0] == FIRST), 0] = MID
        self.buffer.extend(segment.evolve(from_reset=fresh, step_types=types))

    @rule(lengths=st.lists(st.sampled_from([1, 2, 5, 45]), min_size=1, max_size=3))
    def extend_by_runs(self, lengths):
        observations = [self.numbers(length + 1) for length in lengths]
        endings = self.rng.choice([MID, TERMINAL, TIMEOUT], len(lengths))
        self.buffer.extend(runs(observations, endings, np.hstack([x[1:] for x in observations])))
        lane = 0 if self.n == 1 else self.n
        for x, ending in zip(observations, endings, strict=True):
            for t in range(len(x) - 1):
                self.lists.step(lane, x[t], x[t + 1], t == 0, ending if t == len(x) - 2 else MID)
        self.lists.open[lane] = None

    @rule()
    def save_and_load(self):
        folder, before = tempfile.mkdtemp(), self.samplers
        self.buffer.save(folder)
        self.buffer = gb.TrajectoryBuffer.load(folder)
        shutil.rmtree(folder)
        self.samplers = samplers_over(self.buffer)
        for old, new in zip(before, self.samplers, strict=True):
            new.load_state_dict(old.state_dict())
            if len(old):
                a, b = old.draw(8), new.draw(8)
                assert a.batch == b.batch
                assert (a.ids.tolist(), a.weights.tolist()) == (b.ids.tolist(), b.weights.tolist())

    @invariant()
    def holds_the_latest_observations(self):
        self.lists.overwrite()
        held, batch = self.lists.held(), self.buffer.to_trajectories()
        assert seen(batch) == [run.seen[run.lost :] for run in held]
        assert batch.from_reset.tolist() == [run.from_reset and not run.lost for run in held]
        endings = np.maximum(batch.step_types[batch.lengths.cumsum() - 1], MID)
        assert endings.tolist() == [run.ending for run in held]
        assert self.buffer.num_steps == batch.num_steps
        assert batch.evolve(rewards=batch.next_observations) == batch  # which checks all of it

    @invariant()
    def follows_links_to_the_transitions_of_its_copy(self):
        if len(held := self.buffer.to_trajectories()):
            for n_steps in (1, N_STEPS):
                sampler = gb.TransitionSampler(self.buffer, n_steps=n_steps, gamma=GAMMA, seed=0)
                with warnings.catch_warnings(action="ignore"):  # of runs shorter than the sum
                    expected = gb.n_step(held, n_steps, gamma=GAMMA)
                draw = sampler.draw(25 * len(expected))
                items = (held.lengths.cumsum() - held.lengths)[draw.runs] + draw.steps
                assert draw.batch == expected[items]
                assert set(items) == set(range(len(expected)))

    @invariant()
    def draws_every_item_and_no_other(self):
        self.lists.overwrite()
        expected = [(self.lists.transitions(), transitions_in), (self.lists.windows(), windows_in)]
        for sampler, (items, read) in zip(self.samplers, expected * 2, strict=True):
            assert read(sampler[:]) == list(items.values())
            if items:
                draw = sampler.draw(25 * len(items))
                places = zip(draw.runs.tolist(), draw.steps.tolist(), strict=True)
                assert dict(zip(places, read(draw.batch), strict=True)) == items
                if isinstance(sampler, gb.Prioritized):
                    sampler.update(draw.ids, 1 + self.rng.random(len(draw.ids)) / 9)


TestMachine = Machine.TestCase
TestMachine.settings = settings(stateful_step_count=15)
