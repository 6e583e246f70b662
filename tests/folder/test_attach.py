import contextlib
import csv
import io
import json
import math
import shutil
import sys

import numpy as np
import pytest
import torch
from support.processes import started
from support.runs import Killed, contents, die_at, history, killed, points, quiet_run, score, small_model, train, update

import steadyloop as sl
from steadyloop.cli import main
from steadyloop.errors import FolderError
from steadyloop.folder import attached, redirect


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("attach") / "run", maximize="val/acc", keep_every=4)
    return folder


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def results(folder):
    return [{name: x for name, x in row.items() if name != "time"} for row in sl.read_run(folder).attached]


def printed(capsys, *words):
    capsys.readouterr()
    assert main([str(word) for word in words]) == 0
    return capsys.readouterr().out


def test_results_are_kept_apart_from_the_history_and_the_later_wins(run):
    before = history(run)
    sl.attach(run, {"test": {"acc": torch.tensor(0.5), "n": np.int64(3)}, "mean": sl.Mean(3, 4)})
    for _ in range(2):
        sl.attach(run, {"test/acc": 0.25, "far": math.inf})
    sl.attach(run, {"test/acc": 0.125}, step=4)
    assert results(run) == [
        {"step": 4, "test/acc": 0.125},
        {"step": 15, "test/acc": 0.5, "test/n": 3, "mean": 0.75},
        {"step": 15, "test/acc": 0.25, "far": math.inf},
    ]
    assert sl.list_runs(run)[0].attached == {"test/acc": 0.25, "test/n": 3, "mean": 0.75, "far": math.inf}
    assert history(run) == before


def test_the_commands_show_results_with_their_step_once_the_run_has_gone_on(run, capsys):
    sl.attach(run, {"=test\x1b": 0.75})
    assert "0.75 at" not in printed(capsys, "ls", run)
    train(run, epochs=4, maximize="val/acc")
    assert "0.75 at 15" in printed(capsys, "ls", run)
    assert "=test\\x1b  0.75  at step 15" in printed(capsys, "show", run)
    assert json.loads(printed(capsys, "ls", run, "--json"))[0]["attached"] == {"=test\x1b": 0.75}
    (row,) = csv.DictReader(io.StringIO(printed(capsys, "ls", run, "--csv")))
    assert (row["attached.=test\\x1b"], row["attached_at.=test\\x1b"]) == ("0.75", "15")
    rows = list(csv.DictReader(io.StringIO(printed(capsys, "export", run, "-o", "-"))))
    (at,) = (index for index, row in enumerate(rows) if row["steadyloop/attached"])
    assert (rows[at]["'=test\\x1b"], [row["step"] for row in rows[at - 1 : at + 2]]) == ("0.75", ["15", "15", "16"])


def test_the_step_is_that_of_the_row_for_the_open_run_and_for_its_best_weights(tmp_path):
    with quiet_run(tmp_path, maximize="acc") as run:
        run.track(model=small_model())
        for index in run.steps(5):
            run.log(acc=-abs(index - 1))
            if index == 3:
                sl.attach(run.folder, {"within": 1})
    sl.attach(tmp_path, {"test": 2}, step="best")
    assert results(tmp_path) == [{"step": 2, "test": 2}, {"step": 4, "within": 1}]


def test_later_results_follow_no_fork_or_rewind_and_none_follow_a_fresh_start(run, tmp_path):
    sl.attach(run, {"a": 1}, step=8)
    sl.attach(run, {"a": 2}, step=9)
    both = results(run)
    sl.fork(run, tmp_path / "fork", 8)
    sl.rewind(run, 8)
    assert results(tmp_path / "fork") == results(run) == both[:1]
    assert results(tmp_path / "run.old-1") == both
    train(run, fresh=True)
    assert (results(run), results(tmp_path / "run.old-2")) == ([], both[:1])


def test_a_result_does_not_land_in_the_run_that_has_taken_its_runs_place(run, monkeypatch):
    write = attached.write_row
    monkeypatch.setattr(attached, "write_row", lambda *args: (sl.rewind(run, 4), write(*args))[1])
    with pytest.raises(FolderError, match="moved aside"):
        sl.attach(run, {"a": 1})
    assert results(run) == []


def test_the_mirror_gets_results_with_the_next_start_and_restores_them(tmp_path):
    mirror = tmp_path / "mirror"
    train(tmp_path / "a", mirror=mirror, epochs=1)
    with pytest.warns(UserWarning, match="mirror lacks these results"):
        sl.attach(tmp_path / "a", {"test": 1})
    train(tmp_path / "a", mirror=mirror, epochs=1)
    train(tmp_path / "b", mirror=mirror, epochs=1)
    assert results(tmp_path / "b") == [{"step": 5, "test": 1}]


WRITER = """
import os, sys
import steadyloop as sl

for index in range(15):
    sl.attach(sys.argv[1], {sys.argv[2]: index}, step=index)
assert "torch" not in sys.modules
os.fsync = lambda _: os._exit(9) if any(x.endswith(".tmp") for x in os.listdir(sys.argv[1] + "/attached")) else None
sl.attach(sys.argv[1], {"torn": 1}, step=0)
"""


def test_processes_that_attach_beside_a_live_run_lose_nothing_and_a_kill_leaves_no_half(tmp_path):
    with quiet_run(tmp_path) as run, contextlib.ExitStack() as stack:
        commands = [[sys.executable, "-c", WRITER, str(tmp_path), name] for name in "abc"]
        writers = [stack.enter_context(started(command, forked=False)) for command in commands]
        for _ in run.steps(20):
            run.log(loss=1.0)
        assert [writer.wait() for writer in writers] == [9, 9, 9]
    found = sorted(tuple(row.items()) for row in results(tmp_path))
    assert found == [(("step", index), (name, index)) for index in range(15) for name in "abc"]


def test_nothing_reaches_a_real_run_from_a_scratch_start(run, tmp_path, monkeypatch):
    before = contents(run)
    monkeypatch.setenv(redirect.VARIABLE, str(tmp_path / "scratch"))
    monkeypatch.setattr(redirect, "_opened", redirect.Counter())
    sl.attach(run, {"a": 1})
    stand_in = shutil.copytree(run, redirect.claim(tmp_path / "scratch", run, False))
    sl.attach(run, {"b": 2})
    assert contents(run) == before
    assert results(stand_in) == [{"step": 15, "b": 2}]


@pytest.mark.parametrize(
    ("values", "step", "words"),
    [
        (0.5, None, "a dict of names and values"),
        ({}, None, "no values"),
        ({"a/b": 1, "a": {"b": 2}}, None, "a name twice"),
        ({"step": 3}, None, "pass a step as step="),
        ({"a": "0.5"}, None, "Attach a real number"),
        ({"a": torch.ones(2)}, None, r"of shape \(2,\)"),
        ({"a": 1}, 16, "has not got beyond step 15"),
        ({"a": 1}, -1, "at least 0"),
        ({"a": 1}, "warm", "no checkpoint 'warm'"),
        ({"a" * attached.MAX_BYTES: 1}, None, "Attach fewer"),
    ],
)
def test_bad_input_gives_its_cause_and_writes_nothing(original, values, step, words):
    with pytest.raises(sl.SteadyloopError, match=words):
        sl.attach(original, values, step)
    assert not (original / attached.NAME).exists()


def test_a_damaged_result_is_named_and_hides_no_run(run):
    sl.attach(run, {"a": 1})
    (path,) = attached.files_of(run)
    path.write_text('{"step": 15, "time": 1, "a": "0,5"}')
    (summary,) = sl.list_runs(run)
    assert (summary.status, summary.attached) == ("finished", {})
    assert path.name in summary.problem
    assert "'a' is not a number" in sl.check_run(run).problems[0]


def two_loops(folder, places=(), die=False):
    found = {}
    with quiet_run(folder, save_every=1) as run:
        model = small_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        run.track(model=model, opt=optimizer)

        def evaluate(place):
            if place in places:
                found[f"{place}/loss"] = run.evaluate(model, sl.Loader(points(7), batch_size=4), score, place)["loss"]

        evaluate("top")
        for place in ("between", "after"):
            for _ in run.epochs(1):
                evaluate("within")
                for batch in run.batches(sl.Loader(points(8), batch_size=4)):
                    if die and run.step == 1:
                        raise Killed
                    update(model, optimizer, batch)
            evaluate(place)
    return found


def test_an_evaluation_added_to_a_finished_script_is_attached_once_as_an_unbroken_run_logs_it(tmp_path, capsys):
    expected = two_loops(tmp_path / "reference", ["between", "after"])
    two_loops(folder := tmp_path / "run")
    for _ in range(2):
        two_loops(folder, ["top", "between", "after"])
    assert capsys.readouterr().err.count("is attached at step") == 2
    assert [(row["step"], name, row[name]) for row, name in zip(results(folder), expected, strict=True)] == [
        (2, "between/loss", expected["between/loss"]),
        (4, "after/loss", expected["after/loss"]),
    ]
    two_loops(tmp_path / "reference", ["between", "after"])
    assert results(tmp_path / "reference") == history(folder) == []


def test_an_evaluation_that_saw_other_weights_is_not_attached(tmp_path, capsys):
    killed(two_loops, tmp_path / "killed", die=True)
    two_loops(tmp_path / "killed", ["within"])
    two_loops(tmp_path / "thinned")
    shutil.rmtree(next(x.path for x in sl.read_run(tmp_path / "thinned").checkpoints if x.ends_stage == 0))
    two_loops(tmp_path / "thinned", ["between"])
    assert results(tmp_path / "killed") == results(tmp_path / "thinned") == []
    assert capsys.readouterr().err.count("are not kept") == 2


def test_a_resume_that_passes_the_call_with_other_weights_keeps_the_first_result(tmp_path):
    def script(die=None):
        with quiet_run(tmp_path / "run", save_every=1) as run:
            run.track(weight=(weight := torch.zeros(1)))
            for _ in run.epochs(1):
                for _ in run.steps(2):
                    weight += 1
                sl.attach(run.folder, {"score": weight})
                for _ in run.steps(3):
                    die_at(run, die)

    killed(script, die=4)
    script()
    assert [(row["step"], row["score"]) for row in sl.read_run(tmp_path / "run").attached] == [(2, 2)]


def test_a_second_evaluation_of_one_name_is_not_attached_to_a_finished_run(tmp_path, capsys):
    def script(*values):
        with quiet_run(tmp_path / "run") as run:
            run.track(model=(model := torch.nn.Identity()))
            for _ in run.steps(2):
                pass
            for value in values:
                loader = sl.Loader((torch.full((2,), value),), batch_size=2)
                run.evaluate(model, loader, lambda _, batch: {"x": batch[0]}, name="test")

    script(1.0)
    script(2.0, 1.0)
    assert "a name of its own" in capsys.readouterr().err
    assert sl.read_run(tmp_path / "run").attached == []
