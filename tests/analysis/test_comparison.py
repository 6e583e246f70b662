import json
import math
import shutil

import numpy as np
import pytest
import torch
from support.runs import killed, quiet_run, train

import steadyloop as sl
from steadyloop.analysis.comparison import diff_runs
from steadyloop.analysis.differences import Parting, first_parting, tensor_differences
from steadyloop.cli import main


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference") / "run"
    train(folder, config={"lr": 0.1})
    return folder


def logged(folder, rows, **options):
    with quiet_run(folder, **options) as run:
        for index in run.steps(len(rows)):
            run.log(rows[index])
    return folder


def test_a_resumed_run_equals_an_unbroken_one(reference, tmp_path, capsys):
    killed(train, tmp_path, 7, {"lr": 0.1})
    found = diff_runs(reference, tmp_path)
    assert not found.equal and found.steps == (15, 6) and found.parting.name == "step"
    train(tmp_path, config={"lr": 0.1})
    assert main(["diff", str(reference), str(tmp_path)]) == 0
    assert "equal" in capsys.readouterr().out


def test_another_rate_shows_in_the_config_the_history_and_the_tensors(reference, tmp_path, capsys):
    model, _ = train(tmp_path, config={"lr": 0.2}, lr=0.2)
    found = diff_runs(reference, tmp_path)
    assert found.parting == Parting(2, "loss", *(sl.read_run(x).history[1]["loss"] for x in (reference, tmp_path)))
    gap = (model[0].weight.double() - sl.read_run(reference).load()["model"]["0.weight"].double()).abs().max()
    assert {x.path: x.largest for x in found.state}["model.0.weight"] == gap.item()
    assert main(["diff", str(reference), str(tmp_path)]) == 1
    assert "lr: 0.1 -> 0.2" in capsys.readouterr().out


def test_other_conditions_are_shown_but_count_only_when_strict(reference, tmp_path, capsys):
    copy = shutil.copytree(reference, tmp_path / "copy")
    record = json.loads((copy / "run.json").read_text())
    start = record["starts"][0]
    start["versions"]["torch"], start["machine"]["cpu"] = "0.4", "Z80"
    start |= {"git": {"commit": "abc"}, "patch": "code-2.patch"}
    (copy / "code-2.patch").write_text("other code")
    (copy / "run.json").write_text(json.dumps(record))
    assert main(["diff", str(reference), str(copy)]) == 0
    shown = capsys.readouterr().out
    assert all(word in shown for word in ("'0.4'", "'Z80'", "'abc'", "uncommitted"))
    assert main(["diff", str(reference), str(copy), "--strict"]) == 1


def test_settings_and_the_seed_count_unless_ignored(tmp_path):
    a, b = (logged(tmp_path / name, [{"x": 1}], config={"out": name}, seed=ord(name)) for name in "ab")
    assert [change.key for change in diff_runs(a, b).config] == ["out", "seed"]
    assert main(["diff", str(a), str(b), "--ignore", "out"]) == 1
    assert main(["diff", str(a), str(b), "--ignore", "out", "--ignore", "seed"]) == 0


def test_run_state_that_changes_after_the_last_loop_is_compared(tmp_path):
    for name in "ab":
        with quiet_run(tmp_path / name) as run:
            list(run.steps(1))
            run.state["pick"] = name
    assert [x.path for x in diff_runs(tmp_path / "a", tmp_path / "b").state] == ["run.state.pick"]


def test_a_damaged_checkpoint_is_never_called_equal(reference, tmp_path):
    copy = shutil.copytree(reference, tmp_path / "copy")
    (sl.read_run(copy).checkpoints[-1].path / "model.safetensors").write_bytes(b"rot")
    with pytest.warns(UserWarning, match="damaged"):
        assert not diff_runs(reference, copy).equal


def test_timings_and_nan_part_no_histories_but_media_content_does(tmp_path):
    def rows(speed, text):
        return [{"x": math.nan, "perf/speed": speed}, {"note": sl.Text(text)}]

    a, b, c = (logged(tmp_path / str(i), rows(i, text)) for i, text in enumerate(["same", "same", "else"]))
    assert first_parting(a, b) is None
    assert (first_parting(a, c).step, first_parting(a, c).name) == (2, "note")


def test_a_name_that_one_run_lacks_parts_the_histories(tmp_path):
    a, b = logged(tmp_path / "a", [{"x": 1}]), logged(tmp_path / "b", [{"x": 1, "y": 0}])
    assert first_parting(a, b) == Parting(1, "y", None, 0)


@pytest.mark.parametrize(
    ("a", "b", "largest"),
    [
        (torch.tensor(0.0), torch.tensor(-0.0), 0),
        (torch.tensor([math.nan, 1]), torch.tensor([math.nan, 3]), 2),
        (torch.tensor([math.nan]), torch.tensor([1.0]), math.inf),
        (torch.tensor([0], dtype=torch.uint8), torch.tensor([255], dtype=torch.uint8), 255),
        (torch.ones(2, 3).bfloat16().T, torch.zeros(1).bfloat16().expand(3, 2), 1),
        (torch.eye(2).to_sparse(), (3 * torch.eye(2)).to_sparse(), 2),
        (torch.tensor([True]), torch.tensor([False]), 1),
        (torch.tensor([1j]), torch.tensor([-1j]), 2),
        (torch.ones(2), torch.ones(3), None),
        (np.array([1, 2], dtype="u4"), np.array([1, 7], dtype="u4"), 5),
        (math.nan, "text", None),
        (0.5, 0.75, 0.25),
    ],
)
def test_values_differ_by_their_bits_and_say_by_how_much(a, b, largest):
    assert tensor_differences({"x": [a]}, {"x": [a]}) == []
    (found,) = tensor_differences({"x": [a]}, {"x": [b]})
    assert (found.path, found.largest) == ("x.0", largest)
