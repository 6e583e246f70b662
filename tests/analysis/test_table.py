import csv
import io
import json
import math
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from scipy import stats
from support.runs import quiet_run

import steadyloop as sl
from steadyloop.analysis.tables import values
from steadyloop.analysis.tables.estimates import critical_t, rounded
from steadyloop.cli import main
from steadyloop.errors import UsageError

RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, config=None, seed=0, rows=None, watch="val", status="finished", **record):
    """A run as its record and its history, which is far quicker than training one."""
    rows = [{"step": 1, "acc": rows or 0.5 + seed}] if not isinstance(rows, list) else rows
    (folder := Path("runs", name)).mkdir(parents=True)
    end = {"step": rows[-1]["step"], "time": 1}
    start = {"step": 0, "cwd": str(Path.cwd()), "watched": watch, "maximize": True, "end": end}
    own = {"format": 3, "id": name, "folder": str(folder.resolve()), "status": status, "starts": [start]}
    (folder / "run.json").write_text(json.dumps(own | {"config": config or {}, "seed": seed} | record))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))
    return folder


def train(name, seed=0, lr=0.1, steps=4, **options):
    with quiet_run(f"runs/{name}", {"lr": lr}, seed=seed, maximize="val", keep_every=2, **options) as run:
        for step in run.steps(steps):
            run.log(val=[1, 3, 3, 2][step], acc=10 * step + seed)


def cells(table, metric="acc"):
    return [(group.settings, group.metrics[metric].values) for group in table.groups]


def reasons(table):
    return {exclusion.folder.name: exclusion.reason for exclusion in table.excluded}


def has_note(table, text):
    return any(text in note for note in table.notes)


@pytest.mark.parametrize("at", ["last", "best"])
def test_the_numbers_are_those_of_pandas_and_scipy(at, monkeypatch):
    monkeypatch.setattr(values, "BLOCK", 32)  # shorter than a line
    draw, frames = random.Random(0), []
    for lr, seeds in {0.1: 5, 0.2: 2, 0.3: 7}.items():
        for seed in range(seeds):
            rows = []
            for step in range(1, draw.randint(20, 40)):
                rows += [{"step": step, "loss": draw.gauss(0, lr)}, {"step": step, "val": draw.randint(0, 5)}]
                rows += [{"step": step, "a/é": draw.gauss(lr, lr)}]
            write(f"{lr}-{seed}", {"opt": {"lr": lr}}, seed, rows)
            frame = pd.DataFrame(rows).groupby("step").first()
            frames.append({"lr": lr, **frame.loc[frame.val.idxmax() if at == "best" else frame.index[-1]]})
    table = sl.table("runs", ["loss", "val", "a/é"], at=at, baseline={"opt": {"lr": 0.1}})
    expected = pd.DataFrame(frames).groupby("lr")
    assert [group.settings for group in table.groups] == [{"opt.lr": lr} for lr in expected.groups]
    for group in table.groups:
        for name, cell in group.metrics.items():
            ours, theirs = (expected.get_group(lr)[name] for lr in (group.settings["opt.lr"], 0.1))
            assert (cell.mean, cell.std, cell.n) == pytest.approx((ours.mean(), ours.std(), ours.count()), rel=1e-12)
            if name != "val" and not group.is_baseline:
                interval = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval(0.95)
                assert cell.interval == pytest.approx(tuple(interval), rel=1e-9)
                assert cell.difference == pytest.approx(ours.mean() - theirs.mean())
    assert has_note(table, "opt.lr=0.2 has 0, 1;") and has_note(table, "differ in length")


def test_the_critical_value_is_scipys():
    for freedom in (1, 1.01, 1.5, 2, 3.7, 30, 1998, 1e5):
        assert critical_t(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=1e-8)


@pytest.mark.parametrize(
    ("mean", "std", "shown"),
    [
        (0.912345, 0.00012, "0.91234 0.00012"),
        (0.5, 0.0996, "0.50 0.10"),
        (12345.6, 678.9, "12350 680"),
        (1.2346e-9, 5.6e-11, "1.235e-09 5.6e-11"),
        (0.25, 0.0, "0.25 0"),
    ],
)
def test_rounding_keeps_two_digits_of_the_deviation(mean, std, shown):
    assert rounded([mean, std], std) == shown.split()


def test_real_runs_with_a_fresh_start_a_copy_a_fork_and_a_changed_setting():
    train("a", seed=9)
    train("a", fresh=True)
    shutil.copytree("runs/a", "runs/0-copy")
    train("fork", seed=1, fork_from=("runs/a", 2))
    train("changed", seed=2, lr=0.5, steps=2)
    train("changed", seed=2, allow_change=["lr"])
    table = sl.table(["runs", "runs/a"], "acc")
    assert cells(table) == [({}, [30, 31]), ({"steadyloop/changed": "lr: 0.5 -> 0.1 at step 2"}, [32])]
    assert reasons(table) == {
        "0-copy": "duplicate of runs/a: the same settings and seed",
        "a.old-1": "replaced by runs/a; rename it to count it",
    }
    assert has_note(table, "runs/a, runs/fork share up to 2 of 4 steps") and has_note(table, "counts once")
    merged = sl.table("runs", "acc", ignore="steadyloop/changed")
    assert cells(merged) == [({}, [30, 31, 32])] and has_note(merged, "despite lr: 0.5 -> 0.1")
    assert sl.table("runs/a", "acc", at="best").groups[0].metrics["acc"].steps == [2]
    assert cells(sl.table("runs/a.old-1", "acc")) == [({}, [39])]

    sl.attach("runs/a", {"test": 1.0}, step=2)
    sl.attach("runs/a", {"test": 2.0}, step=2)
    sl.attach("runs/a", {"test": 3.0}, step=4)
    assert [cells(sl.table("runs/a", "test", at=at), "test") for at in ("best", "last")] == [[({}, [2])], [({}, [3])]]


def test_a_fork_or_a_rewound_run_counts_only_once_it_has_finished():
    train("a")
    train("b", seed=1)
    sl.fork("runs/a", "runs/fork", 2)
    sl.rewind("runs/b", 2)
    table = sl.table("runs", "acc")
    assert cells(table) == [({}, [30])]
    assert {name: why.split()[0] for name, why in reasons(table).items()} == {
        "b": "stopped",
        "b.old-1": "replaced",
        "fork": "stopped",
    }


def test_a_run_of_an_earlier_release_gives_its_historys_values():
    folder = shutil.copytree(RELEASED / "format-1/finished", "old")
    frame = pd.DataFrame(sl.read_run(folder).history).groupby("step").last()
    assert cells(sl.table(folder, "loss", at="best", minimize="loss"), "loss") == [({}, [frame.loss.min()])]
    assert cells(sl.table(folder, "loss"), "loss") == [({}, [frame.loss.iloc[-1]])]


def test_what_a_run_watches_is_found_in_its_record_or_else_in_its_checkpoint():
    train("a")
    bare = shutil.copytree("runs/a", "bare", ignore=shutil.ignore_patterns("checkpoints"))
    record = json.loads((path := Path("runs/a/run.json")).read_text())
    del record["starts"][0]["watched"], record["starts"][0]["maximize"]
    path.write_text(json.dumps(record))
    assert cells(sl.table("runs/a", "acc", at="best")) == cells(sl.table(bare, "acc", at="best")) == [({}, [10])]


def test_settings_are_equal_by_value_and_a_missing_one_is_no_null():
    for seed, config in enumerate([{"x": [1]}, {"x": [1.0]}, {"x": [True]}, {"x": "1"}, {"x": 1}, {"x": None}, {}]):
        write(str(seed), config, seed)
    table = sl.table("runs", "acc")
    shown = [line.split()[:2] for line in str(table).splitlines()[1:7]]
    assert shown == [["-", "1"], ["null", "1"], ["1", "1"], ['"1"', "1"], ["[true]", "1"], ["[1]", "2"]]
    assert has_note(table, "Only some runs have x")
    assert table.groups[0].metrics["acc"].std is None


@pytest.mark.parametrize(
    "place",
    [
        lambda seed: ({}, seed),
        lambda seed: ({"seed": seed}, 0),
        lambda seed: ({"seed": seed}, seed),
        lambda seed: ({"seed": 7}, seed),
        lambda seed: ({"data": {"split_seed": 100 + seed}}, seed),
        lambda seed: ({"out": f"runs/s{seed}", "run_name": f"s{seed}", "file": f"./runs/s{seed}/x.pt"}, seed),
    ],
)
def test_neither_the_seed_nor_the_runs_own_folder_splits_a_group(place):
    for seed in range(3):
        write(f"s{seed}", *place(seed), rows=seed + 1)
    assert cells(sl.table("runs", "acc")) == [({}, [1, 2, 3])]


def test_a_setting_is_kept_though_it_names_the_folder_or_goes_with_the_seed():
    write("resnet", {"model": "resnet"}, 0)
    write("vit", {"model": "vit"}, 1)
    assert cells(sl.table("runs", "acc")) == [({"model": "resnet"}, [0.5]), ({"model": "vit"}, [1.5])]


@pytest.mark.parametrize("seeds", [1, 2])
def test_a_name_that_is_all_that_tells_models_apart_is_kept(seeds):
    for seed in range(seeds):
        for name in ("resnet", "vit"):
            write(f"{seed}/{name}", {"name": name}, seed)
    assert cells(sl.table("runs", "acc")) == [({"name": name}, [0.5, 1.5][:seeds]) for name in ("resnet", "vit")]


def test_a_time_stamp_is_pointed_out_and_folds_can_be_averaged_over():
    for index in range(4):
        write(str(index), {"fold": index // 2, "began": f"12:0{index}"}, index % 2, index + 1)
    assert has_note(sl.table("runs", "acc"), "add --ignore began")
    assert cells(sl.table("runs", "acc", "fold", ignore="began")) == [({"seed": 0}, [1, 3]), ({"seed": 1}, [2, 4])]
    assert cells(sl.table("runs", "acc", ["seed", "fold"], ignore="beg*")) == [({}, [1, 3, 2, 4])]


def test_a_seed_that_changes_nothing_and_a_test_score_selected_on_itself_are_noted():
    for seed in range(2):
        write(str(seed), {"seed": seed}, rows=[{"step": 1, "test/acc": 0.1}], watch="test/acc")
    table = sl.table("runs", "test/acc", at="best")
    assert all(has_note(table, text) for text in ("the same results", "Run(seed=) does not", "selected on itself"))
    with pytest.warns(UserWarning, match="selected on itself"):
        assert table.to_csv().splitlines()[1] == "0.1,0.0,2"


def test_a_nan_shows_in_the_mean_and_a_missing_metric_in_the_count():
    write("a", rows=[{"step": 1, "acc": 1, "loss": 1}, {"step": 2, "loss": "NaN"}])
    write("b", seed=1, rows=[{"step": 2, "loss": 1}])
    table = sl.table("runs", ["loss", "acc"])
    assert math.isnan(table.groups[0].metrics["loss"].mean)
    assert str(table).splitlines()[1] == "2  nan ± nan  1 (n=1)"
    assert [(x.folder.name, x.metric) for x in table.excluded] == [("b", "acc")]
    assert has_note(table, "NaN or infinite in runs/a") and has_note(table, "before the end in runs/a (step 1 of 2)")


def test_best_takes_no_value_from_another_step_in_silence():
    rows = [{"step": 1, "val": "NaN", "acc": 1}, {"step": 2, "val": 5}, {"step": 3, "val": 4, "acc": 3}]
    write("gap", rows=[*rows, {"step": 3, "test": 7}])
    write("whole", seed=1, rows=[{"step": 1, "val": 5, "acc": 2}, {"step": 2, "val": 5, "acc": 9, "test": 8}])
    write("nan", seed=2, rows=rows[:1])
    write("unwatched", seed=3, rows=rows, watch=None)
    table = sl.table("runs", ["acc", "test"], at="best")
    assert (cells(table), cells(table, "test")) == ([({}, [2])], [({}, [7, 8])])
    assert reasons(table)["gap"] == "no value at the best step, 2; its last is at step 3"
    assert "always NaN" in reasons(table)["nan"] and "--maximize" in reasons(table)["unwatched"]
    assert "test (at end)" in table.to_latex() and has_note(table, "test is from the end")

    write("other", seed=4, rows=rows, watch="acc")
    with pytest.raises(UsageError, match="watch different values"):
        sl.table("runs", "acc", at="best")
    assert cells(sl.table("runs", "acc", at="best", minimize="val")) == [({}, [3, 2, 3, 3])]


def test_best_keeps_to_the_epoch_where_no_steps_are_counted():
    write("a", rows=[{"step": 0, "epoch": n // 2, "acc" if n % 2 else "val": x} for n, x in enumerate([1, 7, 2, 8])])
    assert cells(sl.table("runs", "acc", at="best")) == [({}, [8])]


@pytest.mark.parametrize("flags", [[], ["--markdown"], ["--latex"], ["--csv"], ["--json"]])
def test_every_format_names_the_runs_that_do_not_count(flags, capsys):
    write("good", rows=0.25)
    for seed, status in enumerate(["failed", "stopped", "running"], 1):
        write(status, seed=seed, status=status)
    (write("record", seed=5) / "run.json").write_text("{")
    (write("history", seed=6) / "metrics.jsonl").write_text('{"step":1,"acc":9}\n{"step":2,"acc":')
    trial = write("sweep/trial-000", seed=7, status="stopped")
    entry = {"params": {}, "state": "pruned", "value": 1.0, "error": None, "tries": 0, "progress": 0}
    sweep = {"format": 1, "study": "", "space": {}, "target": 1, "watched": None, "maximize": True, "trials": [entry]}
    (trial.parent / "sweep.json").write_text(json.dumps(sweep))
    assert main(["table", "runs", "--metric", "acc", *flags]) == 0
    out, err = capsys.readouterr()
    said = err if flags in (["--csv"], ["--latex"]) else out
    why = {"failed": "failed", "stopped": "stopped", "running": "crashed", "trial-000": "pruned"}
    for name, reason in (why | {"record": "unreadable", "history": "unreadable"}).items():
        assert re.search(rf'{name}( \(|",\s+"reason": "){reason}', said)
    assert "0.25" in out


NAMES = ["=1+1", "[red]x[/red]", "<b>a</b>|*b* `c` &amp; $d$ [e](f)", r"\input{x}%_^^M#~", "a\nb\x1b[2J", "*--"]


@pytest.fixture
def printed(capsys):
    for index, name in enumerate(NAMES):
        write(str(index), {NAMES[2]: name}, rows=[{"step": 1, **dict.fromkeys(NAMES, 1)}])
    write("a\n\\input{x}<i>", status="failed")

    def run(*flags):
        assert main(["table", "runs", *(f"--metric={name}" for name in NAMES), *flags]) == 0
        return capsys.readouterr().out

    return run


def test_names_stay_text_in_the_terminal_markdown_csv_and_json(printed):
    plain = [name.replace("\n", r"\n").replace("\x1b", r"\x1b") for name in NAMES]
    assert re.split("  +", printed().splitlines()[0]) == [plain[2], "n", *plain]
    tokens = MarkdownIt().enable("table").parse(printed("--markdown"))
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text"}
    texts = ["".join(child.content for child in children) for children in inline]
    assert texts[:8] == [plain[2], "n", *plain] and sorted(texts[8:56:8]) == sorted(plain)
    head, *rows = csv.reader(io.StringIO(printed("--csv")))
    assert head[1] == "'=1+1.mean" and {row[0] for row in rows} == {"'=1+1", *plain[1:]}
    assert json.loads(printed("--json"))["metrics"] == NAMES


def test_names_stay_text_in_latex(printed):
    lines = [line for line in printed("--latex").splitlines() if not line.startswith("%")]
    assert len(lines) == 6 + len(NAMES)
    assert r"\textbackslash{}input\{x\}\%\_\textasciicircum{}\textasciicircum{}M\#\textasciitilde{}" in lines[2]
    assert lines[4].startswith("{*}-{}- ")
    commands = {x for x in re.findall(r"\\([a-z]+)", "\n".join(lines)) if not x.startswith("text")}
    assert commands == {"begin", "end", "toprule", "midrule", "bottomrule"}
    assert {len(re.findall(r"(?<!\\)&", line)) for line in lines[4:-2]} == {len(NAMES) + 1}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"metric": "ac"}, r"Choose from \['acc'\]"),
        ({"over": "fold"}, "No run has the setting 'fold'"),
        ({"baseline": {"lr": 3}}, "fits 0 groups.*lr=1; lr=2"),
        ({"baseline": "runs"}, "fits 2 groups"),
        ({"at": "first"}, "'last' or 'best'"),
        ({"at": "best"}, "never logged"),
        ({"maximize": "acc"}, "along with --at best"),
        ({"folders": []}, "no finished run"),
    ],
)
def test_what_cannot_give_a_table_is_an_error(options, words):
    write("a", {"lr": 1})
    write("b", {"lr": 2})
    with pytest.raises(UsageError, match=words):
        sl.table(**{"folders": "runs", "metric": "acc"} | options)


def test_the_command_compares_with_a_baseline_and_imports_no_numerical_library():
    for index, acc in enumerate([1, 2, 3, 5, 7, 9]):
        write(str(index), {"lr": 0.001 if index < 3 else 1}, index % 3, acc)
    script = (
        "import sys; from steadyloop.cli import main; main('table runs --metric acc --baseline lr=1e-3'.split());"
        "assert not {'torch', 'numpy', 'pandas', 'scipy'} & set(sys.modules)"
    )
    out = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    low, high = stats.ttest_ind([5, 7, 9], [1, 2, 3], equal_var=False).confidence_interval()
    assert out.splitlines()[1:3] == [
        "0.001  3  2.0 ± 1.0  baseline",
        f"1      3  7.0 ± 2.0  +5.0 [{low:+.1f}, {high:+.1f}]",
    ]


def test_a_folder_of_data_is_a_setting_and_a_nested_seed_is_the_seed_if_no_other_varies():
    for seed, name in enumerate(["cifar", "mnist"]):
        write(f"data/{name}", {"data_dir": name}, seed)
        write(f"nested/{seed}", {"train": {"seed": seed}}, rows=1.0 + seed)
    assert cells(sl.table("runs/data", "acc")) == [({"data_dir": "cifar"}, [0.5]), ({"data_dir": "mnist"}, [1.5])]
    assert cells(sl.table("runs/nested", "acc")) == [({}, [1.0, 2.0])]


def test_an_attached_value_that_hides_a_logged_one_is_noted_and_never_replaces_what_is_selected_on():
    train("a")
    sl.attach("runs/a", {"val": 9, "acc": 7}, step=2)
    table = sl.table("runs/a", ["val", "acc"], at="best")
    assert (cells(table, "val"), cells(table)) == ([({}, [3])], [({}, [7])])
    assert has_note(table, "not the 10 that was logged")


def test_a_score_that_is_attached_to_a_run_without_steps_is_not_taken_for_the_best_epochs():
    with quiet_run("runs/a", maximize="val") as run:
        for epoch in run.epochs(3):
            run.log(val=-epoch)
    sl.attach("runs/a", {"acc": 43})
    assert sl.table("runs/a", "acc", at="best").at_end == ["acc"]


def test_a_score_of_an_earlier_end_does_not_hide_that_of_the_present_one():
    for steps in (3, 4):
        train("a", steps=steps)
        sl.attach("runs/a", {"test": steps})
    assert cells(sl.table("runs/a", "test", at="best"), "test") == [({}, [4])]
