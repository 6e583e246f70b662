"""The same script on one, two and three real processes."""

import re
import signal
import time

import pytest
import torch
from support.processes import command, outputs_of, run_ranks, run_to_end, started_ranks, torchrun
from support.runs import assert_identical, assert_same_run

import steadyloop as sl

SHARED = ["evaluation", "helpers", "moved", "moved_sharded"]
SCENARIOS = {
    1: SHARED,
    2: [
        *SHARED,
        *("names", "draws", "wrapped", "load_sharded", "stops", "nan_on_one_rank", "collectives"),
        *("streams", "again=streams:9", "again=streams"),
        *("late_files:6", "late_files"),
        *("signalled", "term=signalled:SIGTERM", "term=signalled", "usr1=signalled:SIGUSR1", "usr1=signalled"),
        *("unfreezing", "thawed=unfreezing:5", "thawed=unfreezing"),
        "own_group",
    ],
    3: SHARED,
}
pytestmark = pytest.mark.xdist_group("ranks")  # They share the jobs below.


class Job:
    def __init__(self, root, count):
        self.root, self.count = root, count
        self.output = run_to_end(torchrun(count, command("on_ranks.py", root, *SCENARIOS[count])))

    def results(self, word):
        return [torch.load(self.root / f"{word}.{rank}.pt") for rank in range(self.count)]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return {count: Job(tmp_path_factory.mktemp("ranks"), count) for count in SCENARIOS}


@pytest.mark.parametrize("count", [1, 2, 3])
def test_evaluation_counts_each_sample_once_also_when_a_rank_gets_none(jobs, count):
    for result in jobs[count].results("evaluation"):
        assert result["means"] == pytest.approx([2.0, 2.0, 2.0])  # A batch's own mean is in float32.
        assert result["predicted"] == [[11, 1, 1, 1, 1]] * 3
        assert result["single"] == 10


@pytest.mark.parametrize("count", [2, 3])
def test_all_ranks_evaluate_with_rank_0s_statistics_and_keep_their_own(jobs, count):
    for result in jobs[count].results("evaluation"):
        assert result["normed"] == jobs[1].results("evaluation")[0]["normed"]
        assert result["statistics kept"]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_helpers_work_at_any_process_count(jobs, count):
    for rank, result in enumerate(jobs[count].results("helpers")):
        assert result["run"] == result["plain"] == [rank, count, rank == 0, list(range(count)), count - 1]
        assert result["found"] == (rank > 0)
    assert jobs[count].output.count("printed once") == 1


def assert_trained_alike(folder, reference):
    """The same samples with the same noise at every step, and the same weights but for rounding."""
    view, expected = sl.read_run(folder), sl.read_run(reference)
    assert view.status == "finished"
    for row, wanted in zip(view.history, expected.history, strict=True):
        assert row | {"time": 0} == wanted | {"time": 0} | (
            {"val/out": pytest.approx(wanted["val/out"], abs=1e-5)} if "val/out" in wanted else {}
        )
    for name, part in (("model", lambda state: state), ("opt", lambda state: state["state"])):
        torch.testing.assert_close(part(view.load()[name]), part(expected.load()[name]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("scenario", ["moved", "moved_sharded"])
def test_short_and_uneven_batches_give_the_gradients_of_one_process(jobs, count, scenario):
    assert_trained_alike(jobs[count].root / scenario, jobs[1].root / "moved")


def test_a_run_moved_from_one_to_two_to_three_to_one_process_sees_the_same_samples(jobs, tmp_path):
    for count, step in [(1, 2), (2, 7), (3, 10), (1, "")]:
        outputs = run_ranks(count, command("on_ranks.py", tmp_path, f"moved:{step}", f"moved_sharded:{step}"))
        assert ("no longer exact" in outputs[0] and "process count" in outputs[0]) == (step != 2)
    for scenario in ("moved", "moved_sharded"):
        assert [start["world_size"] for start in sl.read_run(tmp_path / scenario).starts] == [1, 2, 3, 1]
        assert_trained_alike(tmp_path / scenario, jobs[1].root / "moved")


def test_each_rank_writes_only_its_own_shards_and_a_replicated_model_is_written_once(jobs):
    sharded, replicated = (sl.read_run(jobs[2].root / name).checkpoints[-1] for name in ("moved_sharded", "moved"))
    assert [sharded.files.read(part)["module.0.weight"]["@piece"].shape for part in ("model", "model@1")] == [
        (3, 4),
        (2, 4),
    ]
    assert (replicated.ranks_of("model"), replicated.ranks_of("own")) == (["model"], ["own", "own@1"])
    assert {path.suffix for path in sharded.path.rglob("*.*")} == {".json", ".safetensors"}


def test_weights_saved_under_ddp_and_compile_load_into_plain_sharded_and_replicated_models(jobs):
    expected = jobs[2].results("wrapped")[0]
    assert_identical(dict(sl.read_run(jobs[2].root / "wrapped").load()["model"]), expected)
    for loaded in jobs[2].results("load_sharded"):
        assert_identical(loaded, (expected, expected))


def test_metrics_are_reduced_by_name_over_the_ranks_that_gave_them(jobs):
    assert jobs[2].results("names") == [{"a": 2, "b": 20, "c": 7}] * 2
    (row,) = sl.read_run(jobs[2].root / "names").history
    assert (row["a"], row["b"], row["c"]) == (2, 20, 7)


def test_ranks_draw_alike_between_loops_and_differently_inside_them_and_in_workers(jobs):
    first, second = jobs[2].results("draws")
    assert (first["set-up"], first["epochs"]) == (second["set-up"], second["epochs"])
    assert len({*first["steps"], *second["steps"]}) == 8
    assert len({*first["samples"], *second["samples"]}) == 24


def test_ranks_whose_streams_end_at_different_times_end_together_and_report_the_rest(jobs):
    first, second = jobs[2].results("streams")
    assert first[0] == 2 + 21 + 0
    assert_identical(first, second)
    assert "left unused: 1 on rank 0" in jobs[2].output
    assert_same_run(jobs[2].root / "again", jobs[2].root / "streams")
    assert sl.read_run(jobs[2].root / "again").starts[-1]["step"] == 9


def test_layers_unfrozen_in_an_earlier_epoch_are_still_synchronised_after_a_resume(jobs):
    assert_identical(*jobs[2].results("thawed=unfreezing"))
    assert_same_run(jobs[2].root / "thawed", jobs[2].root / "unfreezing")


def test_stop_on_all_ranks_ends_at_that_step_and_on_one_rank_ends_all(jobs):
    first, second = jobs[2].results("stops")
    assert first == second
    assert first[0] == 36 <= first[1]


def test_a_nan_on_one_rank_fails_all_and_the_last_finite_checkpoint_stays(jobs):
    assert all("nan at step 3" in message for message in jobs[2].results("nan_on_one_rank"))
    view = sl.read_run(jobs[2].root / "nan_on_one_rank")
    assert (view.status, [saved.step for saved in view.checkpoints]) == ("failed", [2])


def test_our_collectives_follow_the_clock_and_not_the_steps_or_the_names(jobs):
    assert jobs[2].results("collectives") == [{(100, 1): 10, (100, 50): 10, (1000, 1): 10}] * 2


def test_files_that_show_up_late_delay_a_save_and_a_resume_but_break_neither(jobs):
    assert_same_run(jobs[2].root / "late_files", jobs[2].root / "moved")
    assert sl.read_run(jobs[2].root / "late_files").starts[-1]["step"] == 6


@pytest.mark.parametrize(("label", "number"), [("term", signal.SIGTERM), ("usr1", signal.SIGUSR1)])
def test_a_signal_to_one_rank_during_backward_saves_all_at_one_step(jobs, label, number):
    first, second = jobs[2].results(f"{label}=signalled:{number.name}")
    assert first == second == (128 + number, sl.read_run(jobs[2].root / label).starts[-1]["step"])
    assert_same_run(jobs[2].root / label, jobs[2].root / "signalled")


def test_a_group_that_the_script_started_is_used_and_left_open(jobs):
    assert jobs[2].results("own_group") == [[0, 1]] * 2
    assert_same_run(jobs[2].root / "own_group", jobs[2].root / "moved")


@pytest.mark.parametrize(
    ("kind", "count", "cause"),
    [
        ("raise", 3, "ValueError: the first cause"),
        ("die", 2, "Rank 1 (process"),
        ("evaluate", 2, "rank 1 waits for the others at an evaluation"),
        ("break", 2, "The ranks took different paths"),
        ("save", 2, "Bad file descriptor"),
    ],
)
def test_trouble_on_one_rank_ends_all_and_shows_the_first_cause(tmp_path, kind, count, cause):
    with started_ranks(count, command("on_ranks.py", tmp_path, f"trouble:{kind}")) as processes:
        outputs = outputs_of(processes)
    # Far above the few seconds that it takes, and far below any timeout of torch's.
    assert time.time() - float(re.search(r"trouble at ([\d.]+)", outputs[0])[1]) < 60
    for rank, (process, output) in enumerate(zip(processes, outputs, strict=True)):
        assert process.returncode != 0
        assert cause in output or (kind, rank) == ("die", 1), output
    view = sl.read_run(tmp_path / "trouble")
    assert [saved.step for saved in view.checkpoints] == [2]
    view.checkpoints[0].files.verify()
    assert view.status == "failed" or kind == "save"


def test_a_rank_that_is_only_slow_is_left_alone(tmp_path):
    run_ranks(2, command("on_ranks.py", tmp_path, "trouble:slow"), STEADYLOOP_SILENCE_SECONDS=1)
    assert sl.read_run(tmp_path / "trouble").status == "finished"
