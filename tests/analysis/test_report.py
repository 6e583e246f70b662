import base64
import json
import math
import re
import shutil
import statistics
import subprocess
import sys
import traceback

import numpy as np
import pytest
import torch
from support.runs import contents, die_at, killed, quiet_run, train

import steadyloop as sl
from steadyloop.analysis.report import report
from steadyloop.analysis.report.curves import thin
from steadyloop.analysis.report.endings import cause
from steadyloop.cli import main
from steadyloop.errors import FolderError, MissingExtraError, UsageError
from steadyloop.folder.checkpoints import SavedCheckpoint

pytest.importorskip("plotly")


def data_of(page):
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', page.read_text(encoding="utf-8"))[1])


def curve(run, name):
    return [np.frombuffer(base64.b64decode(dict(run["curves"])[name][axis]), "<f8").tolist() for axis in "xy"]


def column(data, title):
    index = [entry["title"] for entry in data["columns"]].index(title)
    return [run["cells"][index] for run in data["runs"]]


def count_to(folder, steps=5, config=None):
    with quiet_run(folder, config, save_every=2) as run:
        run.track(weight=torch.zeros(1))
        for index in run.steps(steps):
            run.log(loss=index)
    return folder


@pytest.fixture
def page(tmp_path):
    return tmp_path / "report.html"


def test_a_report_has_the_history_the_marks_and_the_time_of_a_resumed_run(tmp_path, page):
    folder = tmp_path / "run"
    killed(train, folder, die=7, maximize="val/acc")
    train(folder, maximize="val/acc")
    before, view = contents(folder), sl.read_run(folder)
    data = data_of(report(folder, page))
    (run,) = data["runs"]
    assert curve(run, "loss") == [list(range(1, 16)), [row["loss"] for row in view.history if "loss" in row]]
    assert column(data, "best val/acc") == [max(row.get("val/acc", 0) for row in view.history)]
    assert [mark["step"] for mark in run["restarts"]] == [6]
    assert [mark["step"] for mark in run["checkpoints"]] == [saved.step for saved in view.checkpoints]
    assert run["seconds"]["lost"] == view.starts[1]["lost_seconds"] > 0
    kept = sum(run["seconds"].values()) - run["seconds"]["lost"]
    final = SavedCheckpoint.open(next(folder.glob("checkpoints/*/ending"))).meta["seconds"]
    assert kept == pytest.approx(final["total"])
    assert all(run["seconds"][name] == final[name] for name in ("data", "evaluation", "saving"))
    assert contents(folder) == before
    assert str(tmp_path) not in page.read_text(encoding="utf-8")


def test_the_table_has_the_settings_that_differ_and_each_run_once(tmp_path, page):
    for name, lr in (("a/run", 0.1), ("b/run", 0.2)):
        count_to(tmp_path / name, config={"opt": {"lr": lr}, "width": 8})
    data = data_of(report([tmp_path, tmp_path / "a/run"], page))
    assert column(data, "run") == ["a/run", "b/run"]
    assert column(data, "opt.lr") == [0.1, 0.2]
    assert data["shared"] == [["width", 8], ["seed", 0]]


def test_a_sweep_is_ranked_and_shows_parameters_that_its_runs_were_not_given(tmp_path, page):
    pytest.importorskip("optuna")
    from support.sweeps import quick, work

    drawn = sorted((trial.params["x"] for trial in work(quick, tmp_path / "sweep", 4).trials), reverse=True)
    data = data_of(report(tmp_path / "sweep", page))
    assert column(data, "x") == drawn
    assert column(data, "best score") == pytest.approx(drawn)


def with_rows(folder, rows, config=None, seed=0):
    with quiet_run(folder, config, seed=seed):
        pass
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_a_long_mean_is_taken_before_thinning_and_only_at_the_steps_that_all_runs_have(tmp_path, page):
    values = np.random.default_rng(0).random((3, 16_001))
    for seed, last in enumerate([16_000, 15_500, 16_000]):
        rows = [{"step": step, "loss": values[seed, step]} for step in range(1, last + 1)]
        rows[99]["loss"] = "NaN" if seed == 1 else 0.5
        rows[0] |= {"extra": seed} if seed else {}
        with_rows(tmp_path / f"runs/{seed}", rows, seed=seed)
    (group,) = data_of(report(tmp_path / "runs", page))["groups"]
    loss, extra = (dict(group["curves"])[name] for name in ("loss", "extra"))
    assert (loss["runs"], loss["count"], loss["partial"], extra["runs"]) == (3, 15_500, 500, 2)
    assert loss["broken"] == {"count": 1, "first": 100, "last": 100}
    points = list(zip(*curve(group, "loss"), np.frombuffer(base64.b64decode(loss["deviation"]), "<f8"), strict=True))
    assert len(points) < 15_500
    for step, mean, deviation in points[-200:]:
        seeds = values[:, int(step)].tolist()
        assert (mean, deviation) == pytest.approx((statistics.mean(seeds), statistics.stdev(seeds)))


def test_runs_are_grouped_over_the_setting_that_is_named(tmp_path, page):
    for fold in range(2):
        with_rows(tmp_path / f"runs/{fold}", [{"step": 1, "loss": fold}], {"data": {"fold": fold}})
    assert data_of(report(tmp_path / "runs", page))["groups"] == []
    assert main(["report", str(tmp_path / "runs"), "-o", str(page), "--over", "data.fold"]) == 0
    (group,) = data_of(page)["groups"]
    assert curve(group, "loss") == [[1], [0.5]]
    with pytest.raises(UsageError, match="No run has the setting 'flod'"):
        report(tmp_path / "runs", page, over="flod")


def test_a_run_whose_setting_changed_on_the_way_is_not_averaged_with_those_that_always_had_it(tmp_path, page):
    def script(seed, lr, die=None):
        with quiet_run(tmp_path / f"runs/{seed}", {"lr": lr}, seed=seed, save_every=2, allow_change=["lr"]) as run:
            run.track(weight=torch.zeros(1))
            for _ in run.steps(4):
                die_at(run, die)
                run.log(loss=lr)

    killed(script, 2, 0.5, die=2)
    for seed in range(3):
        script(seed, 0.1)
    groups = data_of(report(tmp_path / "runs", page))["groups"]
    assert [(x["members"], x["changes"]) for x in groups] == [([0, 1], []), ([2], [[2, "lr: 0.5 -> 0.1"]])]


def test_a_killed_run_without_a_checkpoint_has_its_end_and_the_time_up_to_its_last_row(tmp_path, page):
    with_rows(tmp_path / "run", [{"step": 7, "time": 1090, "loss": 1}])
    path = tmp_path / "run/run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"status": "running", "starts": [{"time": 1000}]}))
    shutil.rmtree(tmp_path / "run/checkpoints")
    data = data_of(report(tmp_path / "run", page))
    assert column(data, "time") == [90]
    assert [data["runs"][0]["ending"][key] for key in ("text", "step")] == ["was killed", 7]


def test_an_error_is_placed_in_the_script_and_shown_without_code_or_passwords():
    try:
        json.loads("")
    except ValueError as error:
        error.args = ("no postgresql://ada:abc123@db/runs\n  second line",)
        message, place = cause("".join(traceback.format_exception(error)))
    assert re.fullmatch(r"json.decoder.JSONDecodeError: no postgresql://\S+@db/runs\n  second line", message)
    assert "abc123" not in message
    assert place.startswith("test_report.py, line")


@pytest.mark.parametrize("length", [301, 1000, 12_345])
def test_thinning_keeps_the_spikes_the_ends_the_nans_and_the_mean(length):
    rng = np.random.default_rng(length)
    steps, values = np.arange(1.0, length + 1), rng.random(length)
    spikes = np.arange(20, length - 20, length // 10)
    values[spikes], values[spikes + 1], values[spikes + 2] = 50 + spikes, -50 - spikes, math.nan
    thinned = thin(steps, values, 100)
    assert len(thinned["x"]) <= 2 * 100 + 2 + len(spikes)
    assert {1, length, *steps[spikes], *steps[spikes + 1], *steps[spikes + 2]} <= set(thinned["x"])
    np.testing.assert_array_equal(thinned["y"], values[thinned["x"].astype(int) - 1])
    assert np.average(thinned["mean"], weights=thinned["weight"]) == pytest.approx(np.nanmean(values))


def test_long_curves_and_large_images_stay_within_the_size(tmp_path, page):
    rng = np.random.default_rng(0)
    with quiet_run(tmp_path / "run") as run:
        for _ in run.steps(30):
            run.log(sample=sl.Image(rng.random((3, 256, 256))))
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        for step in range(31, 20_000):
            file.write(json.dumps({"step": step} | {f"m{k}": 99 if step == 7777 else 1 for k in range(12)}) + "\n")
    (shown,) = data_of(report(tmp_path / "run", page))["runs"]
    assert page.stat().st_size <= 10_000_000
    assert dict(zip(*curve(shown, "m11"), strict=True))[7777] == 99
    steps = [frame["step"] for frame in dict(shown["media"])["sample"]["frames"]]
    assert {1, 15, 30} <= set(steps)
    assert len(steps) < dict(shown["media"])["sample"]["chosen"] == 30
    (shown,) = data_of(report(tmp_path / "run", page, size_mb=20))["runs"]
    assert len(dict(shown["media"])["sample"]["frames"]) == 30


def test_a_live_run_is_reported_as_far_as_it_has_come(tmp_path, page):
    with quiet_run(tmp_path / "run") as run:
        for _ in run.steps(3):
            run.log(loss=1)
        assert column(data_of(report(run.folder, page)), "status") == ["running"]


@pytest.mark.parametrize(
    ("tail", "notes"),
    [
        ('{"step":6,"lo', 0),
        ("\r\n\r\n", 0),
        ("rubbish\n", 1),
        ('{"step":"NaN","loss":1}\n', 1),
        ('{"step":6,"loss":1' + "0" * 400 + "}\n", 1),
    ],
    ids=["torn", "blank", "no row", "no step", "huge"],
)
def test_a_bad_line_leaves_the_curve_before_it(tmp_path, page, tail, notes):
    with (count_to(tmp_path / "run") / "metrics.jsonl").open("a") as file:
        file.write(tail)
    data = data_of(report(tmp_path / "run", page))
    assert curve(data["runs"][0], "loss") == [[1, 2, 3, 4, 5], [0, 1, 2, 3, 4]]
    assert len(data["notes"]) == notes


def test_a_damaged_checkpoint_or_a_newer_run_is_noted_and_hides_nothing_else(tmp_path, page):
    damaged = sl.read_run(count_to(tmp_path / "runs/damaged")).checkpoints[-1].path
    for path in damaged.glob("*.json"):
        path.write_text("{")
    (count_to(tmp_path / "runs/newer") / "run.json").write_text('{"format": 99}')
    data = data_of(report(tmp_path / "runs", page))
    assert column(data, "status") == ["finished", "unreadable"]
    assert [mark["step"] for mark in data["runs"][0]["checkpoints"]] == [4]
    assert damaged.name in data["notes"][0]
    assert "format 99" in data["notes"][1]
    assert str(tmp_path) not in json.dumps(data)
    with pytest.raises(FolderError, match="format 99"):
        report(tmp_path / "runs/newer", page)


def test_media_that_is_missing_or_a_link_stays_out_of_the_page(tmp_path, page):
    with quiet_run(tmp_path / "run") as run:
        for index in run.steps(3):
            run.log(sample=sl.Text(f"text {index}"))
    missing, link, _ = sorted(run.folder.glob("media/*/*"))
    (tmp_path / "outside").write_text("from outside")
    missing.unlink()
    link.unlink()
    link.symlink_to(tmp_path / "outside")
    reel = dict(data_of(report(run.folder, page))["runs"][0]["media"])["sample"]
    assert [frame["text"] for frame in reel["frames"]] == ["text 2"]
    assert reel["unreadable"] == 2


def test_bad_arguments_are_named_and_overwrite_nothing(tmp_path, page, monkeypatch):
    folder = count_to(tmp_path / "run")
    page.write_text("earlier")
    before = contents(tmp_path)
    with pytest.raises(UsageError, match=r"ends in \.html"):
        report(folder, folder / "run.json")
    with pytest.raises(UsageError, match="at least one folder"):
        report([], page)
    with pytest.raises(FolderError, match="holds no run"):
        report([folder, folder / "checkpoints"], page)
    with pytest.raises(FolderError, match="Cannot write"):
        report(folder, page / "below.html")
    monkeypatch.setitem(sys.modules, "plotly", None)
    with pytest.raises(MissingExtraError, match="'report' extra"):
        report(folder, page)
    assert contents(tmp_path) == before


def test_the_command_gives_one_line_for_a_folder_that_is_no_run(tmp_path, page, capsys):
    assert main(["report", str(tmp_path), "-o", str(page)]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert "holds no run" in line


def test_the_command_writes_its_page_without_torch(tmp_path, page):
    code = "import sys; from steadyloop.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "report", count_to(tmp_path / "run").name], cwd=tmp_path, check=True)
    assert column(data_of(page), "steps") == [5]


def test_the_groups_are_those_of_the_table_and_average_scores_of_different_steps(tmp_path, page):
    for seed in range(3):
        folder = tmp_path / f"runs/{seed}"
        with quiet_run(folder, {"out_dir": str(folder)}, seed=seed) as run:
            for _ in run.steps(4):
                run.log(loss=seed)
        sl.attach(folder, {"score": seed}, step=seed + 1)
    with pytest.raises(ZeroDivisionError), quiet_run(folder, {"out_dir": str(folder)}, seed=2, fresh=True) as run:
        for step in run.steps(4):
            run.log(loss=0)
            run.log(inverse=1 / (2 - step))
    data = data_of(report(tmp_path / "runs", page))
    (group,) = data["groups"]
    assert curve(group, "loss")[1] == [sl.table(tmp_path / "runs", "loss").groups[0].metrics["loss"].mean] * 4
    assert (group["left_out"], curve(group, "score (attached)")) == ([[2, "failed"], [3, "replaced"]], [[2], [0.5]])
    assert column(data, "score at step") == [1, 2, None, 3]
