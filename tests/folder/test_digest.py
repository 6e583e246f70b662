import json
import math
import shutil

import pytest
import torch
from support.runs import Killed, killed, quiet_run

import steadyloop as sl
from steadyloop.analysis.listing import summarize
from steadyloop.folder import digest, history

ACCURACIES = {500: 0.5, 1100: 0.9, 1500: math.nan, 1800: 0.6}


def script(folder, die=1900, accuracies=ACCURACIES, **options):
    with quiet_run(folder, **{"save_every": 1000, "maximize": "val/acc", **options}) as run:
        run.track(model=torch.nn.Linear(1, 1))
        run.log(early=7)
        for index in run.steps(2000):
            if index == die:
                raise Killed
            run.log({f"value/{n}": (index + n) / 7 for n in range(11)})
            if index + 1 in accuracies:
                run.log({"val/acc": accuracies[index + 1]})


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    killed(script, folder := tmp_path_factory.mktemp("digest") / "run")
    return folder


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.fixture
def best(monkeypatch):
    """Gives a run's best value and step, after checking its latest values and how much was read for them."""
    sizes, skim = [], history.skim_lines
    monkeypatch.setattr(history, "skim_lines", lambda data: sizes.append(len(data)) or skim(data))

    def of(folder, most=digest.EVERY_BYTES + 4096):
        sizes.clear()
        summary = summarize(folder)
        assert sum(sizes) <= most
        latest = {name: x for row in sl.read_run(folder).history for name, x in row.items()}
        assert summary.last == {name: x for name, x in latest.items() if name not in ("step", "epoch", "time")}
        assert summary.last["early"] == 7
        return summary.best, summary.best_step

    return of


def test_a_run_that_died_between_checkpoints_has_its_best_and_latest_values(run, best):
    assert best(run) == (0.9, 1100)


def test_they_are_known_before_the_first_checkpoint(tmp_path, best):
    killed(script, tmp_path, 900)
    assert best(tmp_path) == (0.5, 500)


def test_a_resume_forgets_the_values_that_it_has_cut_off(run, best):
    killed(script, run, 1050)
    assert best(run) == (0.5, 500)
    script(run, None, {1200: 0.7})
    assert best(run) == (0.7, 1200)


def test_a_resume_that_watches_the_other_way_finds_the_earlier_best(run, best):
    script(run, None, maximize=None, minimize="val/acc")
    assert best(run) == (0.5, 500)


def test_a_fork_a_rewind_and_a_restored_run_have_their_own(run, tmp_path, best):
    sl.fork(run, tmp_path / "fork", 1000)
    sl.rewind(run, 1000)
    assert best(tmp_path / "fork") == best(run) == (0.5, 500)
    killed(script, tmp_path / "lost", mirror=tmp_path / "mirror")
    killed(script, tmp_path / "restored", 1050, mirror=tmp_path / "mirror")
    assert best(tmp_path / "restored") == (0.5, 500)


@pytest.mark.parametrize("text", [None, "", '{"history": {"bytes": 1', '{"history": 3}', "[]"])
def test_a_missing_or_torn_digest_changes_no_answer(run, best, text):
    (run / digest.NAME).unlink() if text is None else (run / digest.NAME).write_text(text)
    assert best(run, math.inf) == (0.9, 1100)


def test_a_digest_that_is_ahead_of_the_history_is_not_believed(run, best):
    lines = (run / history.NAME).read_bytes().splitlines(keepends=True)
    (run / history.NAME).write_bytes(b"".join(lines[:1050]) + b'{"step":10')
    assert best(run) == (0.5, 500)


def test_a_folder_with_no_digest_that_fits_is_read_whole(run, best):
    record = json.loads((run / "run.json").read_text())
    del record["starts"][0]["watched"], record["starts"][0]["maximize"]
    (run / "run.json").write_text(json.dumps(record))
    (run / history.NAME).write_bytes(b"\xef\xbb\xbf" + (run / history.NAME).read_bytes().replace(b"\n", b"\r\n"))
    assert best(run, math.inf) == (0.9, 1100)
