import numpy as np
import pytest

import garage_batches as gb
from garage_batches.core.nest import leaves, map_leaves
from tests.audit.test_robot_data import space
from tests.builders import MID
from tests.formats.files import d4rl

pytest.importorskip("matplotlib")
Image = pytest.importorskip("PIL.Image")

RED, GREEN, BLUE = (250, 3, 3), (3, 250, 3), (3, 3, 250)


def save(seen, actions=None, lengths=None, *, options=None, **fields):
    """Store runs as "set". Each final observation is the first of all."""
    rows = len(next(leaves(seen))[1])
    actions = np.arange(rows) % 9 if actions is None else actions
    lengths = np.array(lengths or [rows])
    batch = gb.TrajectoryBatch(
        env_spec=gb.EnvSpec(space(seen), space(actions)),
        observations=seen,
        last_observations=map_leaves(lambda x: x[[0] * len(lengths)], seen),
        actions=actions,
        step_types=np.full(rows, MID),
        lengths=lengths,
        **{"rewards": np.ones(rows)} | fields,
    )
    gb.save(batch, "set", **options or {})


def plain(colours, height=17, width=23):
    return np.uint8(colours)[:, None, None].repeat(height, 1).repeat(width, 2)


def where(colour, pixels=None, tolerance=0):
    """The mean row and column of a large patch of a colour in a.png, or None."""
    pixels = (np.asarray(Image.open("a.png")) if pixels is None else pixels)[::5, ::5]
    at = np.argwhere((np.abs(pixels.astype(int) - colour) <= tolerance).all(2))
    return at.mean(0) if len(at) > 120 else None


def test_a_strip_has_that_episodes_frames_in_order_and_then_its_final_one(run):
    other = (250, 3, 250)
    save(plain([BLUE, other, RED, GREEN]), lengths=[2, 2])
    assert run("show set --episode 1 --out a.png") == (
        0,
        "a.png: drew episode 1 (2 steps, return 2, cut)\n",
        "",
    )
    assert where(other) is None
    assert where(RED)[1] < where(GREEN)[1] < where(BLUE)[1]


def test_each_camera_has_a_strip_whatever_its_layout(run):
    first = plain([RED] * 3).transpose(0, 3, 1, 2)
    stale = plain([(9, 9, 99)] * 3)
    save(
        {
            "a": first,
            "b": np.concatenate([stale, plain([GREEN] * 3)], 3).transpose(0, 3, 1, 2),
            "c": np.stack([stale, plain([BLUE] * 3)], 1),
            "d": np.full((3, 9, 11), 77, np.uint8),
            "e": plain([(30, 40, 50, 60)] * 3).transpose(0, 3, 1, 2) + np.eye(17, 23, dtype="u1"),
            "f": plain([(250, 250, 3)] * 3) / 255,
            "g": plain([(3, 250, 250, 255)] * 3),
            "points": np.zeros((3, 100, 3)),
        },
        {"arm": np.zeros((3, 2, 7)), "grip": np.arange(3)},
    )
    assert run("show set --out a.png")[::2] == (0, "")
    colours = [RED, GREEN, BLUE, (77,) * 3, (60,) * 3, (250, 250, 3), (3, 250, 250)]
    pixels = np.asarray(Image.open("a.png"))
    rows = [where(colour, pixels)[0] for colour in colours]
    assert rows == sorted(rows)
    assert where((9, 9, 99)) is None


def test_a_strip_decodes_only_its_own_frames(run, monkeypatch):
    pytest.importorskip("zstandard")
    from garage_batches.store.codecs import ZSTD

    save(plain([RED] * 90, 16, 16), lengths=[30, 60], options={"compression": "zstd"})
    decode, calls = ZSTD.decode_into, []
    monkeypatch.setattr(type(ZSTD), "decode_into", lambda _, *x: calls.extend(x[0]) or decode(*x))
    assert (run("info set")[0], len(calls)) == (0, 0)
    assert (run("show set --episode 1 --out a.png")[0], len(calls)) == (0, 8)


def test_a_video_has_each_steps_frame_at_the_recorded_rate(run):
    av = pytest.importorskip("av")
    colours = [RED] * 16 + [GREEN, BLUE]
    save({"a": plain(colours), "b": np.zeros((18, 9, 9), "u1")}, options={"metadata": {"fps": 7}})
    assert run("show set --out a.mp4")[::2] == (0, "")
    with av.open("a.mp4") as file:
        assert file.streams.video[0].average_rate == 7
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    assert len(frames) == 18
    assert all(where(colours[i], frames[i], 12) is not None for i in (0, 15, 16, 17))


@pytest.mark.parametrize("out", ["a.png", "a.mp4"])
def test_no_cameras_no_rewards_one_step_and_any_text(run, tmp_path, out):
    pytest.importorskip("av")
    task = np.array([r"pay $\nope{$ 5 \x1b 拿起 " * 500])
    save(np.zeros((1, 3)), rewards=np.zeros(1), episode_infos={"task": task})
    assert run(f"show set --out {out}") == (
        0,
        f"{out}: drew episode 0 (1 step, no reward, cut)\n",
        "",
    )


def test_invalid_and_long_episodes_are_drawn_under_the_number_that_check_gives(run, tmp_path):
    rewards = np.r_[1, 1, np.nan, np.inf, np.ones(9996)]
    d4rl(tmp_path / "a.npz", range(10_000), terminals=[9999], timeouts=[0], rewards=rewards)
    assert "At episode 1 step 1" in run("check a.npz")[1]
    assert "(9,999 steps, return nan, terminated)" in run("show a.npz --episode 1 --out a.png")[1]
    status, _, err = run("show a.npz --episode 0 --out b.png --missing-final drop")
    assert (status, "holds no whole step" in err) == (1, True)


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("--episode 2 --out a.png", "has 2, counted from 0."),
        ("--episode -1 --out a.png", "--episode"),
        ("--out a.gif", ".png or .mp4"),
    ],
)
def test_a_wrong_call_draws_nothing(run, tmp_path, rest, words):
    save(np.zeros((2, 3)), lengths=[1, 1])
    status, _, err = run(f"show set {rest}")
    assert (status, words in err) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["set"]
