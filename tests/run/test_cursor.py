import json
import subprocess
import sys

import pytest

from steadyloop.errors import ResumeError
from steadyloop.run.cursor import Cursor, Place


def walk(cursor, script, visit):
    """Follow a script of (kind, bound, inner loops), calling `visit` at each point where a checkpoint may be."""
    yielded = []

    def arrive():
        if cursor.at_goal:
            cursor.go_live()

    def loop_over(kind, bound, inners=()):
        loop = cursor.open(kind, bound)
        while loop.record is None and loop.done < bound:
            arrive()
            cursor.begin(loop)
            if kind != "epochs":
                yielded.append((loop.path, cursor.batch, cursor.step))
            for inner in inners:
                loop_over(*inner)
            cursor.advance(loop)
            if loop.done < bound:
                visit()
        cursor.close(loop, "done")
        if len(loop.path) == 1 and not cursor.replaying:
            visit()
        arrive()

    for stage in script:
        loop_over(*stage)
    cursor.finish()
    return yielded


SCRIPT = [("steps", 3), ("epochs", 3, [("batches", 2), ("steps", 3)]), ("batches", 2)]


def checkpoints(script):
    cursor, saved = Cursor(), []
    yielded = walk(cursor, script, lambda: saved.append(json.loads(json.dumps(cursor.state_dict()))))
    return yielded, saved, cursor.state_dict()


def test_a_replay_from_any_place_yields_exactly_the_iterations_after_it():
    everything, saved, final = checkpoints(SCRIPT)
    assert len(everything) == 20
    for state in saved:
        cursor = Cursor(state)
        assert walk(cursor, SCRIPT, lambda: None) == everything[state["counters"][0] :]
        assert cursor.state_dict() == final


def test_places_name_the_stage_epoch_loop_and_batch():
    _, saved, _ = checkpoints(SCRIPT)
    assert [Cursor(state).goal.place for state in saved[1:7]] == [
        Place(0, batches=2),
        Place(0, after="loop"),
        Place(1, 0, 0, 1),
        Place(1, 0, 1, 1),
        Place(1, 0, 1, 2),
        Place(1, 1),
    ]


def test_a_finished_script_yields_nothing_and_reaches_its_end():
    cursor = Cursor(checkpoints(SCRIPT)[2])
    assert walk(cursor, SCRIPT, lambda: None) == []
    assert cursor.at_goal
    assert cursor.step == 20


def test_the_last_loop_continues_when_its_bound_grows():
    cursor = Cursor(checkpoints([("steps", 2), ("steps", 2)])[2])
    assert walk(cursor, [("steps", 2), ("steps", 4)], lambda: None) == [((1,), 2, 4), ((1,), 3, 5)]


@pytest.mark.parametrize(
    "changed",
    [
        [("steps", 3), ("steps", 2)],
        [("steps", 2), ("steps", 1)],
        [("steps", 2), ("batches", 2)],
        [("steps", 2)],
    ],
)
def test_other_changes_to_the_loops_are_refused(changed):
    with pytest.raises(ResumeError, match="fresh=True"):
        walk(Cursor(checkpoints([("steps", 2), ("steps", 2)])[2]), changed, lambda: None)


def test_an_epoch_that_ends_before_the_place_is_refused():
    state = checkpoints([("epochs", 2, [("steps", 2), ("steps", 2)])])[1][1]
    with pytest.raises(ResumeError, match="epoch 0 ended without reaching"):
        walk(Cursor(state), [("epochs", 2, [("steps", 2)])], lambda: None)


def test_a_break_counts_a_step():
    cursor = Cursor()
    loop = cursor.open("steps", None)
    cursor.begin(loop)
    cursor.close(loop, "early")
    assert (cursor.step, loop.done) == (1, 1)


def test_the_cursor_and_the_folder_readers_import_without_torch():
    code = "import sys, steadyloop.run.cursor; steadyloop.read_run; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
