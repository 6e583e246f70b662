"""The comparison's verdicts, on runs made up to be right or wrong in one way each."""

import runpy
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

judge = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "peers" / "judge.py")))

BATCHES = [[0, 1], [2, 3], [3, 0], [1, 2]]  # four samples, two epochs
KILLED = -signal.SIGKILL


def start(batches, first=0, code=0, final="w4", inputs="x", finite=True, error=""):
    notes = [
        {"kind": "step", "ids": ids, "inputs": inputs, "weights": f"w{number}", "finite": finite}
        for number, ids in enumerate(batches, first)
    ]
    if code == 0:
        notes.append({"kind": "end", "weights": final, "valid_loss": 2.0})
    return judge.Start(code, [notes], error)


@pytest.mark.parametrize(
    ("second", "grade", "words"),
    [
        (start(BATCHES[1:], 1), "pass", "same bits"),
        (start(BATCHES[1:], 1, final="other"), "partial", "same batches"),
        (start(BATCHES[1:], 1, final="other", inputs="y"), "partial", "other augmentation"),
        (start([[3, 2], *BATCHES[2:]], 1, final="other"), "partial", "other order"),
        (start([[0, 1], *BATCHES[2:]], 1), "FAIL", "2 samples repeated"),
        (start(BATCHES[2:], 1), "FAIL", "6 samples instead of 8"),
        (start(BATCHES), "FAIL", "from step 0"),
        (start(BATCHES[1:], 9), "FAIL", "never had"),
        (start([]), "FAIL", "trains nothing"),
        (start([], code=1, error="KeyError"), "FAIL", "KeyError"),
        (start([], code=None), "FAIL", "hangs"),
    ],
)
def test_only_an_exact_resume_passes(second, grade, words):
    verdict = judge.exact_resume(start(BATCHES), start(BATCHES[:3], code=KILLED), second, samples=4, epochs=2)
    assert verdict.grade == grade
    assert words in verdict.words


def test_a_fault_that_did_not_happen_gives_no_verdict():
    whole, rest = start(BATCHES), start(BATCHES[1:], 1)
    with pytest.raises(judge.NoTrial):
        judge.exact_resume(whole, whole, rest, 4, 2)
    with pytest.raises(judge.NoTrial, match="not seeded"):
        judge.exact_resume(whole, start(BATCHES[:3], code=KILLED, inputs="y"), rest, 4, 2)
    with pytest.raises(judge.NoTrial):
        judge.killed_in_save(start(BATCHES[:3], code=1), rest)


def test_the_samples_of_all_ranks_count():
    def ranks(*shares):
        return judge.Start(1, [start(share, code=1).ranks[0] for share in shares])

    rest = start(BATCHES[1:], 1)
    assert judge.continuation(ranks([[0], [2]], [[1], [3]]), rest, 4, 2).grade == "pass"
    assert judge.continuation(ranks([[0], [2]], [[0], [2]]), rest, 4, 2).grade == "FAIL"


def test_another_process_count_passes_only_with_the_same_final_weights():
    first = start(BATCHES[:3], code=KILLED, inputs="half a batch")
    grades = [
        judge.same_bits_elsewhere(start(BATCHES), first, second, 4, 2).grade
        for second in (start(BATCHES[1:], 1), start(BATCHES[1:], 1, final="other"), start(BATCHES[2:], 1))
    ]
    assert grades == ["pass", "partial", "FAIL"]


@pytest.mark.parametrize(
    ("final", "code", "log", "grade"),
    [
        ("w4", 0, "", "pass"),
        ("other", 0, "warning: the scheduler has started over", "pass"),
        ("other", 1, "SchedulerError", "pass"),
        ("other", 0, "warning: something differs", "partial"),
        ("other", 0, "", "FAIL"),
        ("other", 0, "Loading /runs/scheduler-error/2", "FAIL"),
        ("other", 0, "Warning: 7 workers in /b/c may starve the scheduler", "FAIL"),
        ("other", None, "warning: scheduler", "FAIL"),
    ],
)
def test_a_mistake_is_noticed_only_by_a_message_that_a_sound_restart_lacks(final, code, log, grade):
    second, control = start(BATCHES[1:], 1, code, final), start(BATCHES[1:], 1)
    second.log, control.log = log, "Warning: 2 workers in /a may starve the scheduler"
    assert judge.noticed(start(BATCHES), second, control, "scheduler").grade == grade


@pytest.mark.parametrize(
    ("code", "log", "verdict"),
    [
        (1, "The others wait for rank 1.\n  in stuck_here", ("pass", "names it, with its stack")),
        (1, "[Rank 0]: Ranks 1 failed to pass monitoredBarrier in 10000 ms", ("pass", "names it")),
        (1, "[Rank 0]: Ranks 1, 2 failed to pass monitoredBarrier", ("partial", "ends, but does not name it")),
        (
            1,
            "[rank2]: Timed out waiting 10000ms\n  rank : 1 (local_rank: 1)",
            ("partial", "ends, but does not name it"),
        ),
        (None, "The others wait for rank 1.", ("FAIL", "hangs")),
    ],
)
def test_only_the_stuck_rank_may_be_blamed(code, log, verdict):
    assert judge.stuck_rank(start(BATCHES[:2], code=code), log, at=3) == verdict
    with pytest.raises(judge.NoTrial):
        judge.stuck_rank(start([], code=code), log, at=3)


def test_a_failure_must_be_reported_and_leave_a_good_checkpoint():
    failed, rest = start(BATCHES[:3], code=1), start(BATCHES[1:], 1)
    assert judge.stops_and_recovers(failed, rest).grade == "pass"
    assert judge.stops_and_recovers(start(BATCHES), rest) == ("FAIL", "ends as a success")
    assert judge.stops_and_recovers(failed, start(BATCHES)).grade == "FAIL"
    assert "NaN" in judge.stops_and_recovers(failed, start(BATCHES[1:], 1, finite=False)).words
    assert judge.killed_in_save(start(BATCHES[:3], code=KILLED), rest).grade == "pass"
    assert judge.killed_in_save(start(BATCHES[:3], code=KILLED), start([], code=1)).grade == "FAIL"


@pytest.mark.parametrize(("logged", "grade"), [([(4, 2.000001)], "pass"), ([(4, 2.01)], "FAIL"), ([], "FAIL")])
def test_an_evaluation_may_differ_by_rounding_only(logged, grade):
    assert judge.evaluation(start(BATCHES), logged).grade == grade


@pytest.mark.parametrize(
    ("ids", "update", "words"),
    [
        ([1, 0], [3.0, 4.0], "equals whole batches"),
        ([1, 0], [1.5, 2.0], "last update is 0.50x the right size"),
        ([1, 0], [4.0, 3.0], "last update is 1.00x the right size"),
        ([1, 0], [0.0, 0.0], "no last update"),
        ([1], [3.0, 4.0], "samples dropped or repeated"),
    ],
)
def test_accumulation_must_give_the_update_of_the_whole_batch(ids, update, words):
    notes = [{"kind": "accumulated", "ids": ids, "last_update": update, "expected": [3.0, 4.0]}]
    verdict = judge.accumulation(judge.Start(0, [notes]), samples=2)
    assert verdict == ("pass" if words.startswith("equals") else "FAIL", words)


def test_a_history_must_hold_each_step_once_with_its_value():
    curve = [(1, 0.9), (2, 0.8), (3, 0.7)]
    appended = [*curve[:2], *curve[1:]]
    assert judge.history(curve, curve, 3).grade == "pass"
    assert judge.history(curve, curve[1:], 3) == ("FAIL", "1 steps missing")
    assert judge.history(curve, appended, 3) == ("FAIL", "1 steps twice or extra")
    assert judge.history(curve, [*curve[:2], (3, 0.6)], 3).grade == "partial"
    assert judge.history(curve, judge.as_tensorboard_shows(appended), 3).grade == "pass"


def test_only_lines_of_the_main_job_are_counted():
    source = '''
import os

def main():
    """Two
    lines."""
    # A comment.
    print(
        os.sep)

    if os.sep:  # for one row
        print()
    return 1

def accumulate():
    return 2
'''
    assert judge.user_lines(source) == 4
