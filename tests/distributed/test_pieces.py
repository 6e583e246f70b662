"""Stepper(pieces=) gives the same bits on any number of real processes."""

import pytest
import torch
from support.pieces import ended, move
from support.processes import command, run_ranks
from support.runs import assert_identical, assert_same_run, history

import steadyloop as sl

pytestmark = pytest.mark.xdist_group("pieces")
SCENARIOS = ["language", "halves", "vision", "by_hand", "stream", "ready_made", "dropping"]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    found = {}

    def job(count):
        if count not in found:
            root = tmp_path_factory.mktemp(f"pieces-{count}")
            found[count] = root, run_ranks(count, command("in_pieces.py", root, *SCENARIOS))[0]
        return found[count]

    return job


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_weights_optimizer_state_losses_and_evaluations_are_the_same_on_any_count(jobs, scenario, count):
    assert_same_run(jobs(count)[0] / scenario, jobs(1)[0] / scenario)
    assert len({row.get("loss", row.get("made")) for row in history(jobs(count)[0] / scenario)}) > 5


def test_an_ordinary_script_gets_no_warning(jobs):
    assert "warning" not in jobs(1)[1].lower()


def test_a_parameter_that_no_rank_uses_gets_no_gradient_and_one_that_any_piece_uses_does(jobs):
    steps = [int(state["step"]) for state in sl.read_run(jobs(3)[0] / "vision").load()["opt"]["state"].values()]
    assert len(steps) == 9  # of 11 parameters
    assert 0 < min(steps) < max(steps) == 9


def test_a_run_moved_by_kills_from_one_to_three_to_four_to_two_processes_has_the_same_bits(jobs, tmp_path):
    move(tmp_path, "language", [(1, 6), (3, 10), (4, 14), (2, "")])
    assert_same_run(tmp_path / "language", jobs(1)[0] / "language")


@pytest.mark.parametrize("scenario", ["vision", "by_hand"])
def test_buffers_second_loaders_and_batches_drawn_by_hand_move_to_more_processes(jobs, tmp_path, scenario):
    move(tmp_path, scenario, [(2, 6), (3, "")])
    assert_same_run(tmp_path / scenario, jobs(1)[0] / scenario)


def test_a_step_that_depends_on_the_count_is_named_at_the_resume(tmp_path):
    ended(1, tmp_path, "centred:6")
    output, _ = ended(2, tmp_path, "centred")
    assert sl.read_run(tmp_path / "centred").starts[-1]["check"] == "differs"
    assert "depends on the process count" in output


@pytest.mark.parametrize(
    ("scenario", "pieces", "words"),
    [
        ("stream", 1, "Start at most 1"),
        ("own_batches", 8, "ranks have different ones"),
        ("sharded", 8, "Leave out shard"),
    ],
)
def test_what_cannot_be_equal_is_refused(tmp_path, scenario, pieces, words):
    output, codes = ended(2, tmp_path, scenario, PIECES=pieces)
    assert 0 not in codes
    assert words in output


def test_one_process_replays_and_forks_a_run_of_three(jobs, tmp_path):
    folder = jobs(3)[0] / "language"
    given = command("in_pieces.py", folder.parent, "language")
    replay = sl.replay(folder, 14, command=given, batch=tmp_path / "batch.pt")
    assert replay.outcome == "same", replay
    assert len(set(torch.load(tmp_path / "batch.pt", weights_only=False)["indices"])) == 19
    sl.fork(folder, tmp_path / "language", 7, command=given)
    run_ranks(1, command("in_pieces.py", tmp_path, "language"))
    assert history(tmp_path / "language") == history(folder)
    assert_identical(sl.read_run(tmp_path / "language").load(), sl.read_run(folder).load())


def test_explain_finds_a_bad_sample_of_any_rank_in_one_process_by_the_recorded_command(tmp_path, monkeypatch):
    monkeypatch.setenv("BAD_SAMPLE", "17")
    output, _ = ended(3, tmp_path, "language")
    assert "NonFiniteError" in output
    found = sl.explain(tmp_path / "language", yes=True)
    assert (found.bad_samples, found.replay) == ([17], "same"), found
