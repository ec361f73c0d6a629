"""Ctrl-C at each line of collect/. Outside the files named, a quick run takes every `STRIDE`-th."""

import copy
import itertools
import os

import numpy as np
import pytest

import garage_batches as gb
from tests.builders import SCALAR_SPEC
from tests.collect import simulators as sim
from tests.collect.envs import DISABLED, NEXT, SAME, counters, seen
from tests.interrupts import Interrupt, at_every_line

STRIDE = 1 if os.environ.get("HYPOTHESIS_PROFILE") == "thorough" else 31


def interrupts(*files):
    """Each line of these files, and then every `STRIDE`-th line of the whole folder."""
    for file in files:
        yield from at_every_line(f"collect/{file}.py")
    for n in itertools.count(0, STRIDE):
        yield (interrupt := Interrupt(n, "collect/"))
        if interrupt.place is None:
            return


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    monkeypatch.setattr("garage_batches.collect.run_buffer._SEGMENT_CALLS", (2, 2))


def informative(mode):
    infos = {"step_info": lambda n: {"count": n}, "reset_info": lambda n: {"start": n}}
    return counters([1], [3], mode=mode, **infos)


@pytest.mark.parametrize(
    ("method", "mode"), [("episodes", NEXT), ("episodes", DISABLED), ("segment", SAME)]
)
def test_a_collector_salvages_every_episode_that_ended_before_the_latest_call(method, mode):
    for interrupt in interrupts("collector"):
        env, counts = informative(mode), []

        def policy(observations, env=env, counts=counts):
            counts.append([member.count for member in env.envs])
            return np.zeros(2, int)

        collector = gb.Collector(env, policy)
        with interrupt:
            getattr(collector, method)(3)
        if interrupt.place is None or not counts:
            continue
        whole = [[0, 1], [10, 11], [20, 21], [100, 101, 102, 103]]
        whole = whole if method == "segment" else [*whole[:2], whole[3]]
        saved = seen(collector.salvage().evolve())
        assert saved == [episode for episode in whole if episode in saved], interrupt
        for episode in whole:
            assert episode in saved or counts[-1][episode[0] // 100] < episode[-1], interrupt


@pytest.mark.parametrize(("move", "mode"), [("step", SAME), ("reset", NEXT), ("drain", SAME)])
def test_a_recorder_keeps_every_step_that_it_returned_once(move, mode):
    ready = gb.Recorder(informative(mode))
    ready.reset()
    ready.step([0, 0])
    ready.drain()
    ready.step([0, 0])
    moves = {
        "step": lambda env: env.step([0, 0]),
        "reset": gb.Recorder.reset,
        "drain": gb.Recorder.drain,
    }
    before = set(copy.deepcopy(ready).drain(cut=True).observations.tolist())
    for interrupt in interrupts("recorder", "run_buffer"):
        env, batches = copy.deepcopy(ready), []
        with interrupt:
            result = moves[move](env)
            batches += [result] if move == "drain" else []
        batches.append(env.drain())
        firsts = env.reset()[0].tolist()
        env.step([0, 0])
        runs = [run for batch in (*batches, env.drain(cut=True)) for run in batch.evolve()]
        steps = [count for run in runs for count in run.observations.tolist()]
        assert len(steps) == len(set(steps)) and before | set(firsts) <= set(steps), interrupt
        for run in runs:
            (counts,) = seen(run)
            assert counts[1:] == run.env_infos["count"].tolist() == [n + 1 for n in counts[:-1]]
            assert run.episode_infos_by_episode["start"].tolist() == counts[:1], interrupt


@pytest.mark.parametrize("cls", [sim.ManiSkill, sim.EnvPool])
def test_a_builders_call_counts_wholly_or_not_at_all(cls):
    env = cls(False, [[2], [3]])
    ready = gb.SegmentBuilder(SCALAR_SPEC, 2, 4)
    ready.start(env.reset()[0])
    calls = [([0, 1], *env.step([0, 1])) for _ in range(4)]
    ready.add(*calls[0])
    ready.add(*calls[1])
    other = ([1, 1], [7, 8], [0, 0], [False] * 2, [False] * 2)

    def finished(builder, *more):
        for call in more:
            builder.add(*call)
        return builder.build()

    counted = finished(copy.deepcopy(ready), *calls[2:])
    dropped = finished(copy.deepcopy(ready), other)
    for interrupt in interrupts("builder", "step_buffer"):
        builder = copy.deepcopy(ready)
        with interrupt:
            builder.add(*calls[2])
        if len(builder) == 3:
            assert finished(builder, calls[3]) == counted, interrupt
        else:
            assert finished(builder, other) == dropped, interrupt


def test_an_interrupted_build_keeps_its_steps():
    for interrupt in at_every_line("collect/"):
        builder, segment = gb.SegmentBuilder(SCALAR_SPEC, 1, 2), None
        builder.start([1])
        builder.add([0], [2], [1], [True], [False], {"x": [5]})
        with interrupt:
            segment = builder.build()
        segment = builder.build() if segment is None else segment
        builder.add([0], [3], [0], [False], [False])
        assert seen(segment.to_trajectories()) == [[1, 2]], interrupt
        assert segment.env_infos["x"].tolist() == [[5]]
        assert builder.build().observations.tolist() == [[2, 3]], interrupt
