"""start() and finish() are as safe as the `with` block, and a script of one's own finds its way in."""

import argparse
import gc
import json
import os
import signal
import sys

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from support.processes import outputs_of, started, started_ranks
from support.runs import assert_same_run, die_at, history, killed, points, quiet_run, score, small_model, train, update

import steadyloop as sl
from steadyloop.errors import ResumeError, Stopped, UsageError

SCRIPT = """\
import os, signal, sys, torch, steadyloop as sl
run = sl.Run(sys.argv[1], save_every=None, progress=False).start()
run.track(w=(w := torch.zeros(1)))
{before}
for epoch in run.epochs(2):
    for step in run.steps(4):
        run.log(w=w.add_(torch.rand(1)))
        if run.step == 5 and run.rank == run.world_size - 1 and not run.state.get("again"):
            {inside}
{after}
"""


def script(folder, before="", inside="pass", after="run.finish()"):
    (path := folder.parent / "train.py").write_text(SCRIPT.format(before=before, inside=inside, after=after))
    return [sys.executable, str(path), str(folder)]


def ending_of(folder, **lines):
    with started(script(folder, **lines)) as process:
        output = process.communicate()[0]
    return process.returncode, sl.read_run(folder).status, output


@pytest.mark.parametrize(
    ("lines", "code", "status", "words", "saved"),
    [
        ({}, 0, "finished", "", [8]),
        ({"inside": "1 / 0"}, 1, "failed", "ZeroDivisionError", []),
        ({"inside": "1 / 0", "before": "sys.excepthook = lambda *_: print('own hook')"}, 1, "failed", "own hook", []),
        ({"inside": "sys.exit(3)"}, 3, "stopped", "has not called run.finish()", []),
        ({"after": ""}, 0, "stopped", "has not called run.finish()", [8]),
        ({"inside": "os.kill(os.getpid(), signal.SIGTERM)"}, 143, "stopped", "Stopped at step 6", [6]),
        ({"inside": "run.pause()"}, 0, "stopped", "Stopped at step 6", [6]),
        ({"after": "try:\n    1 / 0\nfinally:\n    run.finish()"}, 1, "failed", "ZeroDivisionError", [8]),
    ],
)
def test_each_ending_is_recorded_and_the_run_can_go_on(folder, reference, lines, code, status, words, saved):
    found = ending_of(folder, **lines)
    assert (found[:2], words in found[2]) == ((code, status), True), found
    assert [x.step for x in sl.read_run(folder).checkpoints] == saved
    assert ending_of(folder)[:2] == ending_of(reference)[:2] == (0, "finished")
    assert_same_run(folder, reference)


@pytest.mark.parametrize(("inside", "codes", "status"), [("1 / 0", None, "failed"), ("run.pause()", [0, 0], "stopped")])
def test_an_ending_on_one_rank_ends_all(folder, inside, codes, status):
    with started_ranks(2, script(folder, inside=inside)) as processes:
        outputs = outputs_of(processes)
    found = [process.returncode for process in processes]
    assert found == codes if codes else all(found), outputs
    assert sl.read_run(folder).status == status
    assert codes or "ZeroDivisionError" in sl.read_run(folder).starts[-1]["end"]["error"]


@pytest.mark.parametrize("in_loop", [True, False])
def test_a_stop_signal_closes_and_requeues_before_it_raises(folder, monkeypatch, in_loop):
    requeued = []
    monkeypatch.setattr(sl.distributed.slurm, "requeue_after", lambda number, *_: requeued.append(number))
    hook, run = sys.excepthook, quiet_run(folder).start()
    with pytest.raises(Stopped):
        for _ in run.steps(3):
            signal.raise_signal(signal.SIGUSR1) if in_loop else None
        os.kill(os.getpid(), signal.SIGUSR1)
    assert (sl.read_run(folder).status, requeued, sys.excepthook) == ("stopped", [signal.SIGUSR1], hook)
    run.finish()
    assert sl.read_run(folder).status == "stopped"


def test_in_a_notebook_an_error_in_a_loop_ends_the_run_and_a_second_start_closes_the_first(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setenv("IPYTHONDIR", str(folder.parent))
    shell, opening = InteractiveShell.instance(), f"import steadyloop as sl; run = sl.Run({str(folder)!r}).start()"
    try:
        for cell, status in [
            (opening, "running"),
            ("typo", "running"),
            ("for step in run.steps(5): 1 / (step - 3)", "failed"),
            (opening, "running"),
            (opening, "running"),
            ("for step in run.steps(5): pass", "running"),
            ("run.finish()", "finished"),
        ]:
            shell.run_cell(cell)
            assert sl.read_run(folder).status == status, cell
    finally:
        shell.cleanup()
        InteractiveShell.clear_instance()
        del sys.ps1, sys.ps2, sys.ps3  # Later tests would take this process for an interactive one.
    assert [start["end"]["status"] for start in sl.read_run(folder).starts] == ["failed", "stopped", "finished"]


def test_a_sweep_closes_the_run_of_a_trial_that_raised(folder):
    def trial(params, where):
        run = quiet_run(where, params, minimize="loss").start()
        run.log(loss=1 / params["x"])
        run.finish()

    sl.sweep(trial, {"x": [0, 1]}, folder, trials=4, sampler="random", seed=1, progress=False)
    assert {(run.config["x"], run.status) for run in sl.list_runs(folder)} == {(0, "failed"), (1, "finished")}


def test_finish_is_not_for_a_with_block(folder):
    with quiet_run(folder) as run, pytest.raises(UsageError, match="ends its run by itself"):
        run.finish()


@pytest.mark.parametrize("reseed", [True, False])
@pytest.mark.parametrize("kind", ["epochs", "steps", "batches"])
def test_an_old_checkpoint_is_taken_over_at_its_step_and_is_not_needed_again(folder, reference, tmp_path, kind, reseed):
    def script(folder, die=None):
        torch.manual_seed(0)
        model, loader = small_model(), torch.utils.data.DataLoader(points(8), 4, shuffle=True)
        optimizer = torch.optim.Adam(model.parameters())
        with quiet_run(folder, reseed=reseed, save_every=None) as run:
            run.track(model=model, opt=optimizer)
            if old.exists():
                sl.load(old, model=model, opt=optimizer)
                run.start_at(step=torch.load(old)["step"], epoch=torch.load(old)["epoch"] + 1)
            for _ in run.epochs(52) if kind == "epochs" else [None]:
                for _ in run.steps(104) if kind == "steps" else run.batches(loader, 104 if kind == "batches" else None):
                    die_at(run, die)
                    run.log(loss=update(model, optimizer, points(4)[:]))

    model = small_model()
    update(model, optimizer := torch.optim.Adam(model.parameters()), points(4)[:])
    state = {"model": model.state_dict(), "opt": optimizer.state_dict(), "step": 100, "epoch": 49}
    torch.save(state, old := tmp_path / "old.pt")
    script(reference)
    assert [(row["step"], row["epoch"]) for row in sl.read_run(reference).history[::3]] == [
        (101, 50),
        (104, 51 if kind == "epochs" else 50),
    ]
    assert sl.read_run(reference).load()["opt"]["state"][0]["step"] == 5
    killed(script, folder, 101)
    old.unlink()
    script(folder)
    assert_same_run(folder, reference)


def test_start_at_comes_before_the_first_loop_which_has_the_whole_length(folder):
    with pytest.raises(UsageError, match="whole run's length"), quiet_run(folder) as run:
        run.start_at(epoch=7)
        list(run.epochs(3))
    with pytest.raises(UsageError, match="got no epoch"), quiet_run(folder) as run:
        run.start_at(step=16)
        list(run.epochs(3))
    with pytest.raises(UsageError, match="before that loop"), quiet_run(folder) as run:
        list(run.steps(1))
        run.start_at(5)


@pytest.mark.parametrize(("was", "now"), [({"eval": False}, {"eval": True}), ({"mode": "train"}, {"mode": "test"})])
def test_evaluating_on_the_runs_own_folder_is_sent_to_load(folder, capsys, was, now):
    train(folder, config=was)
    with pytest.raises(ResumeError, match=r"open no Run on its folder: call sl\.load") as refusal:
        train(folder, config=now)
    assert "allow_change" not in str(refusal.value)
    with (
        pytest.raises(ResumeError, match=r"any of the run's loops.*sl\.load"),
        quiet_run(folder, now, allow_change="*") as run,
    ):
        run.track(model=(model := small_model()))
        run.evaluate(model, [points(4)[:]], score)
        assert "sees the weights as the script has built them" in capsys.readouterr().err
    with pytest.raises(SystemExit), quiet_run(folder, now, allow_change="*"):
        sys.exit(0)
    assert "left before any of the run's loops" in capsys.readouterr().err
    assert sl.read_run(folder).status == "finished"


def test_a_changed_interval_of_evaluation_is_still_an_ordinary_change(folder):
    train(folder, config={"eval_every": 1, "eval_ema": False})
    with pytest.raises(ResumeError, match="pass allow_change"):
        train(folder, config={"eval_every": 2, "eval_ema": True})


@pytest.mark.parametrize("how", ["appends", "holds it open", "has begun it"])
def test_a_scripts_own_log_txt_holds_only_its_own_lines(folder, how):
    def script(die):
        if how == "has begun it" and not folder.exists():
            folder.mkdir()
            (folder / "log.txt").touch()
        with quiet_run(folder, save_every=1) as run:
            held = (folder / "log.txt").open("a" if run.replaying else "w", 1) if how == "holds it open" else None
            for step in run.steps(4):
                die_at(run, die)
                with (folder / "log.txt").open("a") as file:
                    print(json.dumps({"step": step}), file=held or file)
                run.print("ours")
            held and held.close()

    killed(script, 2)
    script(None)
    assert [json.loads(line)["step"] for line in (folder / "log.txt").read_text().splitlines()] == [0, 1, 2, 3]
    assert (folder / "steadyloop.log").read_text().count("ours") == 4


def test_a_config_that_changes_after_the_run_was_made_is_named(folder, reference, capsys):
    for where, scale in ((reference, 1), (folder, 2)):
        args = argparse.Namespace(lr=0.1)
        with quiet_run(where, args) as run:
            args.lr *= scale
            list(run.steps(1))
        said = capsys.readouterr().err
        assert said.count("changed its config since it made the Run") == said.count("lr: 0.1 -> 0.2") == scale - 1
    assert history(folder) == history(reference)


def test_the_garbage_collector_is_as_the_script_had_it_once_a_loop_or_the_run_is_over(tmp_path):
    before = gc.get_threshold()
    with quiet_run(tmp_path / "looping") as run:
        assert gc.get_threshold()[:2] == before[:2]
        assert [gc.get_threshold() for _ in run.steps(1)] == [before]
    with pytest.raises(ZeroDivisionError), quiet_run(tmp_path / "failing"):
        print(1 / 0)
    assert gc.get_threshold() == before
    try:
        with quiet_run(tmp_path / "choosing") as run:
            gc.set_threshold(500, 5, 5)
            assert [gc.get_threshold() for _ in run.steps(1)] == [(500, 5, 5)]
    finally:
        gc.set_threshold(*before)
