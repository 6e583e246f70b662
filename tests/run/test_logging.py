import json
import math
import time

import numpy as np
import pytest
import torch
from support.runs import assert_same_run, die_at, killed, quiet_run, train

import steadyloop as sl
from steadyloop import errors


def logged(folder):
    return [{name: x for name, x in row.items() if name != "time"} for row in sl.read_run(folder).history]


def test_each_iteration_and_each_stretch_writes_one_row(folder):
    with quiet_run(folder) as run:
        run.log(size=7)
        for epoch in run.epochs(2):
            for step in run.steps(2):
                run.log({"a": {"b": torch.tensor([step * 1.0])}}, c=1)
                run.log(c=np.float32(2), d=sl.Mean(torch.tensor(3), 4), e=True)
            run.log(end=epoch)
    iteration = {"c": 1.5, "d": 0.75, "e": 1}
    assert logged(folder) == [
        {"step": 0, "epoch": 0, "size": 7},
        {"step": 1, "epoch": 0, "a/b": 0.0, **iteration},
        {"step": 2, "epoch": 0, "a/b": 1.0, **iteration},
        {"step": 2, "epoch": 0, "end": 0},
        {"step": 3, "epoch": 1, "a/b": 0.0, **iteration},
        {"step": 4, "epoch": 1, "a/b": 1.0, **iteration},
        {"step": 4, "epoch": 1, "end": 1},
    ]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_logged_tensor_counts_with_its_value_at_the_call(folder, device):
    with quiet_run(folder) as run:
        total = torch.zeros((), device=device)
        for _ in run.steps(3):
            run.log(total=total, mean=sl.Mean(total, 2))
            total += 1
    assert [(row["total"], row["mean"]) for row in logged(folder)] == [(0, 0), (1, 0.5), (2, 1)]


def test_a_thousand_bf16_ones_average_to_one(folder):
    with quiet_run(folder) as run:
        for _ in run.steps(1000):
            run.log(one=torch.ones((), dtype=torch.bfloat16))
        assert run.mean("one") == 1.0


def test_the_epochs_mean_weighs_means_by_their_counts_and_survives_a_kill(folder):
    def script(die):
        with quiet_run(folder, save_every=1) as run:
            for epoch in run.epochs(2):
                for step in run.steps(3):
                    die_at(run, die)
                    run.log(plain=10 * epoch + step, weighted=[sl.Mean(0, 3), sl.Mean(0, 0), sl.Mean(4, 1)][step])
                    assert run.mean("plain") == 10 * epoch + step / 2
                assert run.mean("weighted") == 1.0
            return run.mean("plain")

    killed(script, 5)
    assert script(None) == 11


def test_a_torn_history_is_cut_back_and_a_later_name_just_appears(folder):
    def script(die, value):
        with quiet_run(folder, save_every=5) as run:
            for step in run.steps(10):
                die_at(run, die)
                run.log(x=value, **({"new": 1} if step >= 8 else {}))

    killed(script, 8, 1)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "x')
    assert [row["step"] for row in logged(folder)] == list(range(1, 9))
    script(None, 2)
    assert [(row["step"], row["x"], row.get("new")) for row in logged(folder)] == [
        (step, 1 if step <= 5 else 2, 1 if step >= 9 else None) for step in range(1, 11)
    ]


def test_the_history_is_strict_json_and_gives_nan_and_infinity_back(folder):
    with quiet_run(folder) as run:
        run.log({"a": math.nan, "b": -math.inf, 'we"ird\n': 1})
    json.loads((folder / "metrics.jsonl").read_text(), parse_constant=pytest.fail)
    (row,) = logged(folder)
    assert (math.isnan(row["a"]), row["b"], row['we"ird\n']) == (True, -math.inf, 1)


@pytest.mark.parametrize("name", ["metrics.jsonl", "run.json"])
@pytest.mark.parametrize("line_end", [b"\r\n\r\n", b"\r"])
def test_files_saved_again_with_a_bom_and_other_line_ends_still_resume(folder, reference, name, line_end):
    train(reference)
    killed(train, folder, 9)
    (folder / name).write_bytes(b"\xef\xbb\xbf" + (folder / name).read_bytes().replace(b"\n", line_end))
    train(folder)
    assert_same_run(folder, reference)


def test_a_row_with_something_other_than_a_number_is_named(folder):
    train(folder)
    (folder / "metrics.jsonl").write_text('{"step": 1, "x": "0.5"}\n{"step": 2, "x": "n/a"}\n')
    with pytest.raises(errors.FolderError, match=r"Line 2 .*'x' is not a number"):
        logged(folder)


def test_a_deleted_history_is_reported_and_does_not_cost_the_weights(folder, capsys):
    killed(train, folder, 9)
    (folder / "metrics.jsonl").unlink()
    train(folder)
    assert "lacks 9 rows" in capsys.readouterr().err
    assert logged(folder)[0]["step"] == 9


@pytest.mark.parametrize(
    ("values", "match"),
    [
        ({"x": torch.ones(3)}, r"'x'.*shape \(3,\)"),
        ({"a": {"b": "text"}}, "'a/b'.*str"),
        ({"x": None}, "NoneType"),
        ({"step": 1}, "its own 'step'"),
        (0.5, r"run\.log\(loss=loss\)"),
    ],
)
def test_a_value_that_cannot_be_logged_is_named(folder, values, match):
    with quiet_run(folder) as run, pytest.raises(errors.UsageError, match=match):
        run.log(values)


def test_the_mean_of_a_misspelt_name_lists_the_real_ones(folder):
    with quiet_run(folder) as run:
        for _ in run.steps(1):
            run.log(loss=1)
        with pytest.raises(errors.UsageError, match=r"\['loss'\]"):
            run.mean("los")


def test_loops_have_the_length_of_their_loader(folder):
    loader = sl.Loader(torch.arange(10), batch_size=4)
    with quiet_run(folder) as run:
        assert [len(run.batches(loader)), len(run.batches(loader, steps=7)), len(run.epochs(2))] == [3, 7, 2]
        assert not hasattr(run.steps(), "__len__")
        assert [batch.tolist() for batch in run.batches(loader, steps=4)][2:] == [[8, 9], [0, 1, 2, 3]]


def test_print_and_notices_reach_log_txt_and_each_start_is_recorded(folder, capsys):
    killed(train, folder, 3)
    train(folder)
    with quiet_run(folder.with_name("other")) as run:
        run.print("hello", 1)
    assert capsys.readouterr().out == "hello 1\n"
    assert "hello 1" in (run.folder / "log.txt").read_text()
    assert "Resuming" in (folder / "log.txt").read_text()
    first, second = sl.read_run(folder).starts
    assert (first["step"], second["step"], second["end"]["status"]) == (0, 2, "finished")
    assert second["versions"]["torch"] == torch.__version__


def test_the_time_of_kept_work_adds_up_across_restarts_and_lost_work_is_counted_apart(folder):
    def slow_score(model, x):
        time.sleep(0.05)
        return {"x": x}

    def script(die):
        with quiet_run(folder, save_every=2) as run:
            for _ in run.steps(4):
                die_at(run, die)
                run.evaluate(None, sl.Loader(torch.ones(1)), slow_score)

    killed(script, 3)
    script(None)
    view = sl.read_run(folder)
    seconds = view.checkpoints[-1].meta["seconds"]
    assert seconds["total"] >= seconds["evaluation"] >= 4 * 0.05
    assert view.starts[0]["lost_seconds"] == 0
    assert view.starts[1]["lost_seconds"] >= 0.04


@pytest.mark.parametrize("arguments", [("loss", 0.5), ({"loss": 0.5}, 7)])
def test_logging_as_other_libraries_do_is_a_type_error_with_the_remedy(folder, arguments):
    with quiet_run(folder) as run, pytest.raises(TypeError, match=r"run.log\(loss=loss\)") as raised:
        run.log(*arguments)
    assert isinstance(raised.value, errors.UsageError) and logged(folder) == []


def test_a_name_that_looks_like_the_start_of_a_row_stays_a_name(folder):
    name = '},{"step":'
    with quiet_run(folder) as run:
        for step in run.steps(3):
            run.log({name: step, "a},{": 1})
    assert [(row[name], row["a},{"]) for row in sl.read_run(folder).history] == [(0, 1), (1, 1), (2, 1)]
