"""A fork or a rewind has the parent's whole state at its step, and neither they nor `thin` lose anything."""

import errno
import functools
import itertools
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import trackers
from support.processes import command
from support.runs import Killed, assert_identical, assert_same_run, contents, history, quiet_run, train
from support.shape_strategies import scripts
from support.shapes import execute
from support.visits import everything_in, script, trained

import steadyloop as sl
from steadyloop.cli.command import main
from steadyloop.errors import DamagedCheckpointError, FolderError, ResumeError, UsageError
from steadyloop.folder.record import read_record

pytestmark = pytest.mark.usefixtures("forked")


@pytest.mark.filterwarnings("ignore:Detected call of")
@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    stages=scripts,
    share=st.floats(0, 1),
    die=st.none() | st.integers(1, 14),
    keep_every=st.none() | st.integers(1, 5),
    keep=st.sampled_from([1, "thinned"]),
    watch=st.booleans(),
)
def test_an_unchanged_fork_equals_its_parent_whose_files_stay_as_they_were(stages, share, die, keep_every, keep, watch):
    options = {"keep": keep, "keep_every": keep_every, "save_every": 3}
    options |= {"minimize": "val/loss", "patience": 3} if watch else {}
    with tempfile.TemporaryDirectory() as name:
        parent, fork = Path(name, "parent"), Path(name, "fork")
        try:
            expected = execute(parent, stages, die, **options)
        except Killed:
            expected = execute(parent, stages, None, **options)
        before, at = everything_in(parent), round(share * expected[2])
        sl.fork(parent, fork, at, command=command("shaped.py", parent, json.dumps(stages), json.dumps(options)))
        rows, theirs = sl.read_run(fork).history, sl.read_run(parent).history
        assert str(rows) == str(theirs[: len(rows)])
        assert {row["step"] for row in rows} - {0} == {row["step"] for row in theirs if 0 < row["step"] <= at}
        assert not sl.check_run(fork).problems
        assert_identical(execute(fork, stages, None, **options), expected)
        assert sl.read_run(fork).starts[-1]["step"] == at
        assert_same_run(fork, parent)
        if any(saved.best for saved in sl.read_run(parent).checkpoints):
            assert_identical(sl.read_run(fork).load("best"), sl.read_run(parent).load("best"))
        assert everything_in(parent) == before


def test_a_fork_after_an_epochs_last_batch_has_its_evaluation_and_the_parents_own_rows(folder, reference, monkeypatch):
    monkeypatch.setenv("TIMING", "dt")
    trained(reference)
    monkeypatch.setenv("NEW_NAME", "1")
    sl.fork(reference, folder, 10, yes=True)
    fork, parent = sl.read_run(folder), sl.read_run(reference)
    assert fork.history == parent.history[:12]
    assert (fork.status, "val/loss" in fork.history[-1]) == ("stopped", True)
    assert sl.replay(folder, 10, yes=True)  # by the parent's command, from a checkpoint that they share
    with pytest.raises(UsageError, match="no start of its own"):
        sl.analysis.relaunch.relaunch_of(folder)


def drawing(folder, steps=12, value=0, **options):
    with quiet_run(folder, **{"keep_every": 4, "save_every": None, **options}) as run:
        run.track(w=(w := torch.zeros(100)))
        (run.folder / "vocabulary.txt").write_text("abc")
        for _ in run.steps(steps):
            w += torch.rand(100)
            run.log(value=value, loss=w.mean(), note=sl.Text(f"{value} at {run.step}"))
        run.save("end") if value else None
    return folder


def test_a_fork_links_the_checkpoints_and_media_and_copies_the_scripts_files(folder, reference):
    drawing(reference)
    (reference / "final.pt").write_text("of a later step")
    (reference / "large.pt").touch()
    os.truncate(reference / "large.pt", 65 << 20)
    made = sl.fork(reference, folder, 8)
    (reference / "large.pt").unlink()
    assert [note.rpartition(": ")[2] for note in made.notes] == ["final.pt.", "large.pt."]
    assert ((folder / "final.pt").exists(), (folder / "large.pt").exists()) == (True, False)
    for path in [*folder.glob("checkpoints/*/*"), *folder.glob("media/*/*")]:
        assert path.samefile(reference / path.relative_to(folder))
    assert (len(list(folder.glob("media/*/*"))), [x.step for x in sl.read_run(folder).checkpoints]) == (8, [4, 8])
    assert not (folder / "vocabulary.txt").samefile(reference / "vocabulary.txt")
    before = contents(reference)
    drawing(folder, value=1)
    assert contents(reference) == before
    shutil.rmtree(reference)
    assert not sl.check_run(folder).problems


def test_without_hard_links_a_fork_copies_only_what_it_needs_and_says_so(folder, reference, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    drawing(reference)
    monkeypatch.setattr(os, "link", refuse)
    assert "no hard link can be made" in sl.fork(reference, folder, 8).notes[0]
    assert [x.step for x in sl.read_run(folder).checkpoints] == [8]
    assert_same_run(drawing(folder), reference)


def test_bad_input_changes_nothing(folder, reference, tmp_path, monkeypatch):
    trained(reference)
    sl.fork(reference, taken := tmp_path / "taken", 8)
    next(shutil.copytree(reference, tmp_path / "damaged").glob("checkpoints/*-step-16/opt.json")).write_text("{}")
    monkeypatch.setenv("SCALE", "2")
    before = everything_in(tmp_path)
    for error, words, call in [
        (UsageError, "no step 21", lambda: sl.fork(reference, folder, 21)),
        (UsageError, "no step 21", lambda: sl.rewind(reference, 21)),
        (FolderError, "exists already", lambda: sl.fork(reference, taken, 8)),
        (FolderError, "not a run folder", lambda: sl.rewind(folder, 8)),
        (UsageError, "cannot lie in that folder", lambda: sl.fork(reference, reference / "b", 8)),
        (UsageError, "Add --yes", lambda: sl.rewind(reference, 9)),
        (DamagedCheckpointError, "opt.json is damaged", lambda: sl.fork(tmp_path / "damaged", folder, 16)),
        (DamagedCheckpointError, "opt.json is damaged", lambda: sl.rewind(tmp_path / "damaged", 16)),
        (DamagedCheckpointError, "Nothing was deleted", lambda: sl.thin(tmp_path / "damaged", 2)),
        (ResumeError, r"(?s)differs at step 9.*at steps 8, 16, 20", lambda: sl.fork(reference, folder, 9, yes=True)),
        (ResumeError, "nothing was changed", lambda: sl.rewind(reference, 12, yes=True)),
        (
            ResumeError,
            "changes its config at its own first start",
            lambda: sl.fork(reference, folder, 9, command=script(reference, "--lr", "0.1")),
        ),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert everything_in(tmp_path) == before


def killed_at_file_operation(number, call):
    """Whether a process that makes the call was killed just before that operation, and did not get through."""
    if (pid := os.fork()) == 0:
        operations = itertools.count(1)

        def hear(event, arguments):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            changes = event in ("os.rename", "os.link", "os.mkdir", "os.remove", "os.rmdir", "os.utime", "os.truncate")
            if (writes or changes) and next(operations) == number:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(hear)
        try:
            call()
        except BaseException:
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


def relative(folder):
    return {path.relative_to(folder): data for path, data in contents(folder).items()}


@pytest.mark.parametrize("verb", ["fork", "rewind", "thin"])
def test_a_kill_at_any_file_operation_loses_nothing_and_the_same_command_completes_it(reference, tmp_path, verb):
    with quiet_run(reference, keep_every=1) as run:
        run.track(w=(w := torch.zeros(1)))
        for _ in run.steps(3):
            run.log(loss=w.add_(1), note=sl.Text("a"))
    original = relative(reference)
    for number in itertools.count(1):
        run, new = shutil.copytree(reference, tmp_path / str(number) / "run"), tmp_path / str(number) / "new"
        call = functools.partial(getattr(sl, verb), run, *([new] if verb == "fork" else []), 1, yes=True)
        if not killed_at_file_operation(number, call):
            break
        if verb == "thin":
            assert not sl.check_run(run).problems
        call()
        made, whole = {"fork": (new, run), "rewind": (run, run.with_name("run.old-1")), "thin": (run, reference)}[verb]
        assert relative(whole) == original, number
        assert (sl.check_run(made).problems, list(run.parent.rglob("*.tmp"))) == ([], []), number
        assert [x.step for x in sl.read_run(made).checkpoints] == ([3] if verb == "thin" else [1])
        assert history(made) == history(reference)[: 3 if verb == "thin" else 1]
        assert len(list(run.parent.iterdir())) == (1 if verb == "thin" else 2)
    assert number > 10


def test_a_start_after_a_killed_rewind_gets_the_old_run_or_the_new_one_whole(reference, tmp_path):
    drawing(reference, 8)
    began = set()
    for number in range(1, 1000, 4):
        run = shutil.copytree(reference, tmp_path / str(number) / "run")
        if not killed_at_file_operation(number, lambda: sl.rewind(run, 4)):  # noqa: B023
            break
        drawing(run, 9)
        assert history(run)[:8] == history(reference)
        began.add(sl.read_run(run).starts[-1]["step"])
    assert began == {4, 8}


def test_each_branch_gets_a_tracker_run_of_its_own_with_its_whole_history(folder, tmp_path, monkeypatch):
    for item in trackers.OFF_THE_NETWORK.items():
        monkeypatch.setenv(*item)
    from mlflow import MlflowClient

    client = MlflowClient(uri := f"sqlite:///{tmp_path}/mlflow.db")
    experiment = client.create_experiment("e", artifact_location=str(tmp_path / "artifacts"))

    def start(folder, steps, value):
        drawing(folder, steps, value, trackers=[sl.trackers.MLflow(uri, "e"), "tensorboard"])

    start(folder, 6, 0)
    sl.fork(folder, tmp_path / "fork", 4)
    start(tmp_path / "fork", 6, 1)
    start(shutil.copytree(folder, tmp_path / "copy"), 7, 2)
    sl.rewind(folder, 4)
    start(folder, 5, 3)
    curves = [client.get_metric_history(x.info.run_id, "value") for x in client.search_runs([experiment])]
    expected = [[0] * 6, [0] * 6 + [2], [0] * 4 + [1, 1], [0] * 4 + [3]]
    assert sorted([point.value for point in curve] for curve in curves) == expected
    assert [x.value for x in trackers.events(folder / "trackers" / "tensorboard").Scalars("value")] == expected[3]


@pytest.mark.parametrize("agreed", [True, False])
def test_after_a_rewind_the_mirror_restores_the_rewound_run(folder, tmp_path, agreed):
    drawing(folder, mirror=tmp_path / "mirror")
    (note,) = sl.rewind(folder, 4, yes=agreed).notes
    assert ("is rewound too" if agreed else "has not been rewound") in note
    if not agreed:
        drawing(folder, 5, 1, mirror=tmp_path / "mirror")
    shutil.rmtree(folder)
    drawing(folder, 6, 1, mirror=tmp_path / "mirror")
    assert [row["value"] for row in sl.read_run(folder).history] == [0, 0, 0, 0, 1, 1]
    assert len(list((tmp_path / "mirror").iterdir())) == 2


def test_ls_show_diff_and_the_report_give_the_lineage(tmp_path, capsys):
    def shown(*words):
        main(list(map(str, words)))
        return capsys.readouterr().out

    a, b, c = (tmp_path / name for name in "abc")
    drawing(a)
    assert f"{b} is a fork of {a} at step 8." in shown("fork", a, b, "--at", 8)
    drawing(b, value=1, skip_steps=[10])
    sl.fork(b, c, 4)
    assert [line.split()[-3:] for line in shown("ls", tmp_path).splitlines()[2:]] == [
        ["a", "at", "8"],
        ["b", "at", "4"],
    ]
    assert json.loads(shown("ls", tmp_path, "--json"))[1]["parent"]["id"] == read_record(a)["id"]
    assert f"lineage\n  forked from {b} at step 4\n  forked from {a} at step 8\n" in shown("show", c)
    assert "[10]" in shown("show", b)
    assert f"B was forked from {a} at step 8\n  They share their first 8 steps." in shown("diff", a, b)
    assert sl.diff_runs(c, a).shared == 4
    page = sl.report(tmp_path, tmp_path / "report.html").read_text()
    assert "forked from a at step 8" in page
    assert '"b at 4"' in page
    assert f"The earlier run is in {a}.old-1." in shown("rewind", a, "--to", 4)


def test_thin_shows_the_costs_asks_and_leaves_what_thinning_all_along_would_have(folder, reference, tmp_path, capsys):
    options = {"epochs": 8, "save_every": 1, "maximize": "val/acc"}
    train(folder, keep_every=1, **options)
    train(reference, keep="thinned", **options)
    sl.fork(folder, tmp_path / "fork", 2)
    before = everything_in(folder)
    assert main(["thin", str(folder)]) == 1
    with pytest.raises(UsageError, match="yes=True"):
        sl.thin(folder)
    assert everything_in(folder) == before
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[3] == "0.00" for line in lines[1:4]] == [False, False, True]  # shared with the fork
    assert main(["thin", str(folder), "--yes"]) == 0
    assert [x.path.name for x in sl.read_run(folder).checkpoints] == [
        x.path.name for x in sl.read_run(reference).checkpoints
    ]
    assert sl.thin(folder, 1, 32, yes=True).freed > 0
    assert [x.step for x in sl.read_run(folder).checkpoints if x.resumable] == [32, 40]
    assert_identical(sl.read_run(folder).load("best"), sl.read_run(reference).load("best"))


def test_a_copy_by_hand_leaves_the_originals_mirror_alone_and_is_one_also_after_a_rewind(folder, tmp_path):
    drawing(folder, mirror=(mirror := tmp_path / "mirror"))
    before, identity = contents(mirror), read_record(folder)["id"]
    started, rewound, later = (shutil.copytree(folder, tmp_path / name) for name in "abc")
    drawing(started, 14, mirror=mirror)
    sl.rewind(rewound, 4, yes=True)
    sl.rewind(folder, 4)
    assert read_record(drawing(later, 14))["id"] != identity
    assert contents(mirror) == before


def test_a_fork_has_its_parents_later_skips_to_be_compared_with(folder, reference, tmp_path):
    drawing(reference, skip_steps=[10])
    drawing(folder, skip_steps=[10], fork_from=(reference, 4))
    drawing(tmp_path / "other", fork_from=(reference, 4))
    assert [sl.read_run(x).starts[-1]["changes"] for x in (folder, tmp_path / "other")] == [
        [],
        ["skip_steps: [10] -> []"],
    ]
