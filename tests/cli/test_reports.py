import json
import subprocess
import sys

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.core.run_index import Ending
from garage_batches.formats.registry import FORMATS
from garage_batches.tables.raw import raw_table
from garage_batches.tables.source import Format, RawData
from tests.builders import two_episodes
from tests.formats.files import d4rl, minari_set, seen


@pytest.fixture
def saved(tmp_path):
    gb.save(two_episodes(env_infos={"x\x1b[2J": np.zeros((7, 2))}), tmp_path / "two")


@pytest.fixture
def faulty(tmp_path):
    rewards = [1, np.nan, 1, 1, np.nan, np.nan]
    d4rl(
        tmp_path / "a.npz",
        range(6),
        range(1, 7),
        [1, 3],
        rewards=rewards,
        actions=[0, 0, 5, 0, 0, 0],
    )


def test_info_as_text_and_json(run, saved):
    status, out, err = run("info two")
    assert (status, err) == (0, "")
    assert "endings             terminated 1, timed out 1, cut 0\n" in out
    assert "action space        Discrete(2)\n" in out
    assert r"env_infos['x\x1b[2J'] float64[2]" in out
    facts = json.loads(run("info two --json")[1])
    assert (facts["format"], facts["episodes"], facts["steps"]) == ("dataset", 2, 7)
    assert facts["return"] == {"mean": 3.5, "std": 0.5, "min": 3, "median": 3.5, "max": 4}


def test_info_describes_invalid_data_and_says_so(run, faulty):
    status, out, err = run("info a.npz --json")
    assert (status, json.loads(out)["steps"], json.loads(out)["return"]["max"]) == (0, 6, 2)
    assert "rewards holds NaN" in err


def test_plot_of_any_data_under_any_name(run, faulty, tmp_path):
    pytest.importorskip("matplotlib")
    d4rl(tmp_path / "$^$.npz", [])
    assert run("info a.npz --plot a.png")[0] == run("info $^$.npz --plot b.svg")[0] == 0
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert run("info a.npz --plot a.txt")[0] == 2


def test_check_passes_sound_data(run, saved):
    assert run("check two") == (0, "two: 2 episodes, 7 steps, 0 errors, 0 warnings\n", "")


def test_check_reports_every_place_of_every_kind(run, faulty):
    status, out, _ = run("check a.npz --json")
    found = {f["kind"]: f for f in json.loads(out)["findings"]}
    assert status == 1
    assert found.keys() == {"nan", "terminations-at-one-length", "unflagged-tail"}
    assert [(at["episode"], at["row"]) for at in found["nan"]["places"]] == [(0, 1), (2, 4), (2, 5)]
    assert run("check a.npz")[1].startswith("error [nan] rewards holds NaN. At episode 0 step 1")


def test_check_takes_spaces_from_an_environment(run, tmp_path):
    keys = {"observations": np.float32([[0] * 4, [9] * 4]), "actions": [2, 0]}
    d4rl(tmp_path / "a.npz", [0, 0], terminals=[1], **keys)
    status, out, _ = run("check a.npz --env CartPole-v1")
    assert status == 1
    assert "error [out-of-bounds] actions has values outside" in out
    assert "warning [out-of-bounds] observations has values outside" in out


def test_check_goes_on_past_episodes_of_the_wrong_size(run, tmp_path):
    minari_set(
        tmp_path / "set", {"observations": [0.0]}, {"rewards": [0, np.nan, 0]}, {"actions": [0]}
    )
    findings = json.loads(run("check set --json")[1])["findings"]
    places = {(f["kind"], f["field"], f["places"][0]["episode"]) for f in findings}
    assert places == {
        ("lengths", "observations", 0),
        ("nan", "rewards", 1),
        ("lengths", "actions", 2),
    }


def test_lengths_that_disagree_in_a_flat_file_are_a_finding(run, tmp_path):
    d4rl(tmp_path / "a.npz", range(4), terminals=[1, 3], actions=[0])
    status, out, _ = run("check a.npz")
    assert status == 1
    assert out.startswith("error [lengths] actions has the wrong number of rows: 4 expected, 1")


@pytest.mark.parametrize("line", ["info two", "check two", "convert two out"])
def test_damage_is_one_line_that_names_the_file(run, saved, tmp_path, line):
    (damaged,) = tmp_path.glob("two/*/rewards*")
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\x01")
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert damaged.name in err
    assert [path.name for path in tmp_path.iterdir()] == ["two"]
    assert json.loads(run("check two --json")[1])["findings"][0]["kind"] == "unreadable"


@pytest.mark.parametrize(
    "line",
    [
        "",
        "check",
        "mend two",
        "check two --split train",
        "check two --max-episode-length 0",
        "check two --env Absent-v0",
    ],
)
def test_a_wrong_call_is_one_line_and_status_2(run, saved, line):
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (2, "", 1)


def test_the_module_runs_as_the_command(tmp_path):
    command = [sys.executable, "-m", "garage_batches", "check", tmp_path / "absent"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)


def test_progress_needs_a_terminal_and_tqdm(run, saved, monkeypatch):
    pytest.importorskip("tqdm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "0/2" in run("check two")[2]
    monkeypatch.setitem(sys.modules, "tqdm", None)
    assert run("check two")[::2] == (0, "")


def test_a_remedy_is_named_only_where_it_works(run, tmp_path):
    d4rl(tmp_path / "a.npz", range(6), range(1, 7), [2, 3], [5])
    assert "--ends timeouts if the terminal flag marks success" in run("check a.npz")[1]
    assert "with ends='timeouts' if" in run("check a.npz --json")[1]
    assert "--ends" not in run("check a.npz --ends timeouts")[1]
    d4rl(tmp_path / "b.npz", range(6), terminals=[2, 3])
    keys = {"timeouts": None, "episode_terminals": [0, 0, 0, 1, 0, 1], "version": "1.0"}
    d4rl(tmp_path / "c.npz", range(6), terminals=[2, 3], **keys)
    assert "[unknown-boundaries]" in run("check b.npz")[1]
    assert "--ends" not in run("check c.npz")[1]  # whose episode_terminals say where episodes end


@pytest.mark.parametrize("terminals", [[], [7]])
def test_wrong_time_outs_can_be_passed_over_only_if_there_are_terminals(run, tmp_path, terminals):
    d4rl(tmp_path / "a.npz", range(8), range(1, 9), terminals, [3])
    out = run("check a.npz")[1]
    assert ("[timeout-carries-on]" in out, "--ends terminals" in out) == (True, bool(terminals))


def test_a_name_that_looks_like_an_argument_is_shown_as_it_is(run, tmp_path):
    d4rl(tmp_path / "ends='x'.npz", [0], [1], [0])
    assert run("check ends='x'.npz")[1].startswith("ends='x'.npz: ")


def test_a_new_format_needs_only_its_record(run, tmp_path, monkeypatch):
    def open_numbers(location, _):
        x = np.loadtxt(location.path)
        columns = {"observations": x, "actions": x[1:], "rewards": x[1:]}
        lengths, endings = np.array([len(x) - 1]), np.array([Ending.TIMED_OUT])
        return RawData.of(raw_table(lengths, endings, columns, extra_rows={"observations": "last"}))

    def write_numbers(export):
        np.savetxt(export.path, seen(next(iter(export.batches())))[0], header="numbers")

    def detect(location):
        return location.start.startswith(b"# numbers")

    format = Format("numbers", detect, open_numbers, write_numbers, suffixes=(".txt",))
    monkeypatch.setitem(FORMATS, "numbers", format)
    gb.write(two_episodes()[0], "a", format="numbers")
    assert run("convert a b.txt --format numbers")[1].endswith("4 steps as numbers\n")
    assert seen(gb.read("b.txt")) == [[1, 2, 3, 4, 5]]
