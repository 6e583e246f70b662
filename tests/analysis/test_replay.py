"""A replay or an audit says whether the steps are the original's, and changes nothing."""

import json
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.processes import SCRIPTS, read_until, run_to_end, started, torchrun
from support.runs import assert_same_run, logged
from support.visits import cut_short, everything_in, script, trained

import steadyloop as sl
from steadyloop.cli.command import main
from steadyloop.errors import DamagedCheckpointError, FolderError, ResumeError, UsageError

pytestmark = pytest.mark.usefixtures("forked")
RELEASED = Path(__file__).parent.parent / "released"
STEADYLOOP = [sys.executable, "-m", "steadyloop"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It has checkpoints at steps 8, 16 and 20."""
    return trained(tmp_path_factory.mktemp("runs") / "a", TIMING="foo")


def without_fingerprints(run, folder):
    (shutil.copytree(run, folder) / "fingerprints.jsonl").unlink()
    return folder


def test_a_replay_gives_the_steps_batch_and_rows_and_leaves_everything_as_it_was(run, tmp_path, monkeypatch):
    for name, value in {"NEW_NAME": "1", "TIMING": "foo", "SIDE_EFFECT": str(tmp_path / "effect")}.items():
        monkeypatch.setenv(name, value)
    before, said = everything_in(run.parent), []
    files = {"batch": tmp_path / "batch.pt", "rows": tmp_path / "rows.jsonl"}
    result = sl.replay(run, 15, since=10, yes=True, progress=said.append, **files)
    assert (result.outcome, result.first, result.last) == ("same", 9, 15)
    assert said[0].startswith("Replaying 7 steps from the checkpoint at step 8, which takes about")
    assert "fine for a timing: foo" in str(result)
    saved = torch.load(files["batch"])
    data = torch.randn(20, 4, generator=torch.Generator().manual_seed(1))
    assert (saved["step"], saved["indices"]) == (15, result.indices)
    assert torch.equal(saved["batch"][0], data[saved["indices"]])
    rows = [json.loads(line) for line in files["rows"].read_text().splitlines()]
    assert [row["step"] for row in rows] == [10, 10, 11, 12, 13, 14, 15, 15]
    assert [row["loss"] for row in rows if "loss" in row] == logged(run, "loss")[9:15]
    assert rows[-2]["size"] == saved["batch"][0].abs().sum().item()
    assert everything_in(run.parent) == before
    assert not (tmp_path / "effect").exists()


@pytest.mark.parametrize(
    ("variables", "outcome", "step", "name"),
    [
        ({"SCALE": "1.001"}, "differs", 9, "model"),
        ({"SCALE": "1.0000002"}, "close", 9, None),
        ({"SHIFT": "0.1"}, "differs", 9, "the batch"),
        ({"SCALE": "2", "SCALE_FROM": "13"}, "differs", 14, "model"),
        ({"EVALUATION": "2"}, "differs", 10, "val/loss"),
        ({"RAISE_IN": "12"}, "failed", None, None),
    ],
)
def test_a_changed_script_is_named_at_its_first_step_and_writes_no_file(
    run, tmp_path, monkeypatch, variables, outcome, step, name
):
    for item in variables.items():
        monkeypatch.setenv(*item)
    result = sl.replay(run, 15, yes=True, rows=tmp_path / "rows")
    assert (bool(result), result.outcome, result.step) == (False, outcome, step), result
    assert name is None or result.name in (name, {"model": "opt"}.get(name))
    assert (tmp_path / "rows").exists() == (outcome == "close")
    assert ("Likely cause" in str(result)) == (outcome != "failed") != (result.error == "RuntimeError: planted")


def test_rows_alone_tell_a_timing_from_a_change(run, folder, monkeypatch):
    without_fingerprints(run, folder)
    monkeypatch.setenv("TIMING", "foo")
    assert sl.replay(folder, 12, yes=True)
    monkeypatch.setenv("SCALE", "1.01")
    result = sl.replay(folder, 12, yes=True)
    assert (result.outcome, result.step, result.name) == ("differs", 10, "loss")


def test_a_value_that_nothing_vouches_for_counts_until_it_is_ignored(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TIMING", "foo")
    without_fingerprints(trained(tmp_path / "a", "--name", "mse"), folder)
    result = sl.replay(folder, 12, yes=True)
    assert (result.outcome, result.name) == ("differs", "foo")
    assert "--ignore 'foo'" in result.text
    assert sl.replay(folder, 12, yes=True, ignore=["f*"])
    assert sl.replay(tmp_path / "a", 15, yes=True)


def test_a_script_that_logs_nothing_is_held_to_its_fingerprints_across_restarts(folder, tmp_path, monkeypatch):
    trained(cut_short(folder, "--name", "", KILL_IN="18"), "--name", "")
    assert [(x.outcome, x.first) for x in sl.audit(folder, yes=True).windows] == [("same", n) for n in (1, 9, 17)]
    assert sl.replay(without_fingerprints(folder, tmp_path / "bare"), 10, yes=True).outcome == "unchecked"
    with pytest.raises(UsageError, match="nothing to compare with"):
        sl.audit(tmp_path / "bare", yes=True)
    monkeypatch.setenv("SCALE", "1.01")
    assert sl.replay(folder, 10, yes=True).outcome == "differs"


def test_each_step_is_replayed_under_the_config_and_the_skips_of_its_time(folder):
    options = {"keep_every": None, "keep": 1, "save_every": 3, "allow_change": ["lr"], "skip_steps": [4]}
    cut_short(folder, "--options", json.dumps(options), RAISE_IN="8")
    flags = "--options", json.dumps(options | {"skip_steps": [9]}), "--lr", "0.01"
    trained(folder, *flags)
    result = sl.replay(folder, 11, yes=True)
    assert (result.outcome, result.first) == ("same", 1), result
    result = sl.replay(folder, 11, command=script(folder, *flags))
    assert result.outcome == "differs"
    assert "config changed later on" in str(result)


def test_the_step_in_which_a_run_died_can_be_replayed_and_a_pause_does_not_end_a_replay(folder, monkeypatch):
    monkeypatch.setenv("PAUSE", "1")
    monkeypatch.setenv("RAISE_IN", "11")
    flags = "--options", json.dumps({"keep": 1, "keep_every": None})
    cut_short(trained(folder, *flags), *flags)
    result = sl.replay(folder, 11, since=1, yes=True, batch=folder.parent / "batch.pt")
    assert (result.outcome, result.error, len(result.indices)) == ("same", "RuntimeError: planted", 4)
    assert "as the original did" in str(result)
    with pytest.raises(UsageError, match="has not got beyond step 10"):
        sl.replay(folder, 12, yes=True)


def test_bad_input_gives_the_cause_and_the_remedy_and_changes_nothing(run, folder, tmp_path):
    shutil.copytree(run, folder)
    next(folder.glob("checkpoints/*-step-8/model.safetensors")).write_bytes(b"cut")
    other = trained(tmp_path / "other")
    before = everything_in(tmp_path)
    for error, words, arguments in [
        (UsageError, "no step 21. Choose one from 1 to 20", {"step": 21}),
        (UsageError, "step must be an integer of at least 1", {"step": 0}),
        (UsageError, "Give the earlier one first", {"step": 3, "since": 4}),
        (UsageError, "no terminal to ask on. Add --yes", {"step": 3, "yes": False}),
        (UsageError, "ranks 0 to 0", {"step": 3, "pdb": True, "rank": 1}),
        (UsageError, "Write it elsewhere", {"step": 3, "rows": folder / "metrics.jsonl"}),
        (UsageError, "folder that exists", {"step": 3, "batch": tmp_path / "no" / "b.pt"}),
        (UsageError, "lies within", {"step": 3, "scratch": folder}),
        (UsageError, "another run than", {"step": 3, "command": script(other)}),
        (UsageError, "without opening a steadyloop.Run", {"step": 3, "command": [*STEADYLOOP, "--version"]}),
        (DamagedCheckpointError, "step-8/model.safetensors is damaged.*move .* out of the run", {"step": 10}),
    ]:
        with pytest.raises(error, match=words):
            sl.replay(folder, **{"yes": True, **arguments})
    assert everything_in(tmp_path) == before


def test_one_of_a_scripts_several_runs_is_found_without_training_the_others(tmp_path):
    (tmp_path / "folds.py").write_text(
        "import torch, steadyloop as sl\n"
        "for fold in range(3):\n"
        "    with sl.Run(f'runs/{fold}') as run:\n"
        "        run.track(w=(w := torch.zeros(1)))\n"
        "        if fold:\n"
        "            sl.load(f'runs/{fold - 1}', w=w)\n"
        "        for _ in run.steps(5):\n"
        "            print(fold, file=open('trained', 'a'), end='')\n"
        "            run.log(loss=w.add_(torch.rand(1)))\n"
    )
    run_to_end([sys.executable, "folds.py"], cwd=tmp_path)
    (tmp_path / "trained").unlink()
    assert sl.replay(tmp_path / "runs" / "1", 5, yes=True)
    assert (tmp_path / "trained").read_text() == "11111"
    shutil.rmtree(tmp_path / "runs" / "0")
    with pytest.raises(UsageError, match="runs/0, which is another run"):
        sl.replay(tmp_path / "runs" / "1", 5, yes=True)


def test_a_fork_that_its_parents_script_makes_is_replayed_on_both_sides_of_its_step(tmp_path):
    (tmp_path / "both.py").write_text(
        "import torch, steadyloop as sl\n"
        "for lr, parent in (1, None), (2, ('runs/1', 4)):\n"
        "    with sl.Run(f'runs/{lr}', {'lr': lr}, keep_every=4, fork_from=parent) as run:\n"
        "        run.track(w=(w := torch.zeros(1)))\n"
        "        split = run.folder / 'split'\n"
        "        split.exists() or split.write_text(str(id(object()) % 997 + 0.5))\n"
        "        for _ in run.steps(8):\n"
        "            run.log(loss=w.add_(lr * torch.rand(1) + float(split.read_text())))\n"
    )
    run_to_end([sys.executable, "both.py"], cwd=tmp_path)
    assert [x.outcome for x in sl.audit(tmp_path / "runs" / "2", yes=True).windows] == ["same", "same"]


def test_a_rate_that_repeats_is_no_evidence_and_a_fork_goes_on_to_the_next_loss(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("LOSS_EVERY", "7")
    without_fingerprints(trained(tmp_path / "a", "--name", "my_loss"), folder)
    assert "For steps 15-16 the run has no loss" in sl.replay(folder, 16, yes=True).text
    monkeypatch.setenv("SCALE", "2")
    assert sl.replay(folder, 13, yes=True).outcome == "unchecked"
    assert [(x.outcome, x.last) for x in sl.audit(folder, yes=True).windows] == [("differs", 7), ("differs", 14)]
    with pytest.raises(ResumeError, match="differs at step 14"):
        sl.fork(folder, tmp_path / "fork", 13, yes=True)


def test_a_live_run_can_be_replayed_and_forked_but_not_rewound_or_thinned(folder):
    with started(script(folder), env=os.environ | {"WAIT_IN": "16"}) as process:
        assert read_until(process, "waiting")
        assert sl.replay(folder, 12, yes=True)
        assert sl.fork(folder, folder.parent / "fork", 8).step == 8
        for refused in (lambda: sl.rewind(folder, 8), lambda: sl.thin(folder)):
            with pytest.raises(FolderError, match=r"is running now, so nothing was changed\. Stop the job"):
                refused()


@pytest.mark.parametrize("name", ["one-rank", "two-ranks"])
def test_a_run_of_an_earlier_release_is_visited_by_its_rows(folder, tmp_path, name):
    def launcher(folder):
        words = [sys.executable, str(RELEASED / "exact.py"), str(folder)]
        return words if name == "one-rank" else torchrun(2, words)

    shutil.copytree(RELEASED / "b201abd" / name, folder)
    result = sl.audit(folder, command=launcher(folder))
    assert [(x.outcome, x.first, "fingerprints" in x.text) for x in result.windows] == [("same", 1, False)]
    assert "nothing to compare after step 8" in str(result)
    assert sl.replay(folder, 7, command=launcher(folder)).text.endswith("logged values.")
    sl.rewind(folder, 5, command=launcher(folder))
    run_to_end(launcher(folder))
    assert_same_run(folder, RELEASED / "b201abd" / f"{name}-unbroken")


def in_a_terminal(arguments, dialogue):
    """Type each answer once its prompt has been shown. Returns the exit status and all that was shown."""
    ours, theirs = pty.openpty()
    process, shown, seen = subprocess.Popen(arguments, stdin=theirs, stdout=theirs, stderr=theirs), b"", 0
    os.close(theirs)
    with open(ours, "r+b", buffering=0) as terminal:  # noqa: PTH123
        try:
            while piece := terminal.read(4096):
                shown += piece
                if dialogue and dialogue[0][0].encode() in shown[seen:]:
                    seen = len(shown)
                    terminal.write(dialogue.pop(0)[1].encode() + b"\n")
        except OSError:  # The last process has closed it.
            pass
    return process.wait(), shown.decode()


def test_pdb_stops_in_the_scripts_own_loop_once_the_command_is_agreed_to(run):
    arguments = [*STEADYLOOP, "replay", str(run), "--step", "12", "--pdb"]
    status, shown = in_a_terminal(arguments, [("[y/N]", "n")])
    assert (status, "Nothing was run or changed" in shown, "paths of its own" in shown) == (2, True, True)
    dialogue = [("[y/N]", "y"), ("(Pdb)", "p ('at', run.step, (X[run.indices] == x).all().item())"), ("(Pdb)", "q")]
    status, shown = in_a_terminal(arguments, dialogue)
    assert status == 0, shown
    assert shown.index("steps 9-11 gave the original's bits") < shown.index("-> began = time.perf_counter()")
    assert "('at', 11, True)" in shown


def test_reading_a_replay_imports_no_torch_into_the_command(run):
    code = (
        f"import sys, steadyloop as sl; assert sl.replay({str(run)!r}, 9, yes=True); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_audit_says_each_window_and_that_they_are_samples(run, capsys, monkeypatch):
    assert main(["audit", str(run), "--", *script(run)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[:3] == [f"steps {first}-{first + 3}: the same bits" for first in (1, 9, 17)]
    assert "cover 12 of 20 steps: windows are samples, and no proof" in lines[-1]
    monkeypatch.setenv("SCALE", "2")
    monkeypatch.setenv("SCALE_FROM", "17")
    assert main(["audit", str(run), "--yes", "--json", "--windows", "2"]) == 1
    windows = json.loads(capsys.readouterr().out)["windows"]
    assert [(window["outcome"], window["step"]) for window in windows] == [("same", None), ("differs", 18)]


def test_git_bisect_with_audit_finds_the_commit_that_changed_the_training(tmp_path):
    def git(*words):
        user = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.run(["git", *user, *words], cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    git("init")
    text, commits = (SCRIPTS / "visited.py").read_text(), []
    for number in range(5):
        text = text.replace("momentum=0.9)", "momentum=0.9, nesterov=True)") if number == 2 else text + "# tidied\n"
        (tmp_path / "train.py").write_text(text)
        git("add", "train.py")
        git("commit", "-m", f"Change {number}")
        commits.append(git("rev-parse", "HEAD").strip())
        if number == 0:
            run_to_end([sys.executable, "train.py", "runs/a"], cwd=tmp_path)
    git("bisect", "start", commits[-1], commits[0])
    shown = git("bisect", "run", *STEADYLOOP, "audit", "runs/a", "--yes", "--windows", "1")
    assert f"{commits[2]} is the first bad commit" in shown


@pytest.mark.parametrize("flags", [[], ["--shard"]])
def test_a_run_of_two_ranks_is_replayed_and_forked_under_its_launcher(folder, tmp_path, flags):
    def launcher(folder):
        return torchrun(2, script(folder, *flags, "--options", '{"skip_steps": [1, 10]}'))

    run_to_end(launcher(folder))
    with pytest.raises(UsageError, match="at the end, as in: -- torchrun --nproc-per-node 2 "):
        sl.replay(folder, 12, yes=True)
    assert sl.replay(folder, 12, batch=tmp_path / "batch.pt", command=launcher(folder))
    saved = torch.load(tmp_path / "batch.pt")
    assert torch.equal(saved["batch"][1], torch.tensor(saved["indices"]) % 3)
    assert [rank["indices"] for rank in saved["ranks"]] == [saved["indices"][:2], saved["indices"][2:]]
    assert sl.fork(folder, tmp_path / "fork", 13, command=launcher(folder)).replay
    run_to_end(launcher(tmp_path / "fork"))
    assert sl.diff_runs(folder, tmp_path / "fork").equal


@pytest.mark.cuda
def test_a_run_on_a_gpu_is_replayed_and_forked(folder, tmp_path):
    trained(folder)
    assert sl.read_run(folder).starts[0]["device"].startswith("cuda")
    assert sl.replay(folder, 12, yes=True, batch=tmp_path / "batch.pt")
    assert torch.load(tmp_path / "batch.pt")["batch"][0].is_cpu
    assert sl.fork(folder, tmp_path / "fork", 13, yes=True).replay
    assert sl.diff_runs(folder, trained(tmp_path / "fork")).equal
