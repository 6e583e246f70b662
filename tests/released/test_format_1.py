"""Run folders that the first release wrote open and resume. CPUs round differently, so only `exact/` must be exact."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from released import sharded, varied
from released.write import IMAGE
from safetensors.torch import load_file
from support.processes import run_ranks
from support.runs import contents
from support.stored import assert_same

import steadyloop as sl
from steadyloop.cli import main

FOLDERS = Path(__file__).parent / "format-1"
pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|deprecated|invariant)")


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(FOLDERS / name, tmp_path / name)


def assert_ends_like_the_release(folder, name, skip=()):
    run, unbroken = sl.read_run(folder), json.loads((FOLDERS / f"{name}-unbroken.json").read_text())
    assert run.status == "finished"
    assert not sl.check_run(folder).problems
    for row, expected in zip(run.history, unbroken["history"], strict=True):
        assert [key for key in row if key != "time"] == list(expected)
        for key, value in expected.items():
            if key not in skip:
                is_exact = key.startswith("exact/") or not isinstance(value, float)
                assert row[key] == (value if is_exact else pytest.approx(value, abs=1e-4)), (row["step"], key)
    state = run.load()
    for module, weights in unbroken["modules"].items():
        assert list(state[module]) == list(weights)
        for key in set(weights) - set(skip):
            assert state[module][key].flatten().tolist() == pytest.approx(weights[key], abs=1e-4), (module, key)


@pytest.mark.parametrize(
    ("name", "status", "steps"),
    [
        ("killed", "crashed", [3, 3, 9, 12]),
        ("sharded", "crashed", [6]),
        ("finished", "finished", [12]),
        ("image", "stopped", [1, 19]),
    ],
)
def test_a_released_folder_opens_whole_and_reading_leaves_it_as_it_was(copy, name, status, steps):
    folder = copy(name)
    before, run, found = contents(folder), sl.read_run(folder), sl.check_run(folder)
    assert (run.status, found.problems, [saved.step for saved in found.whole]) == (status, [], steps)
    assert found.rows == len(run.history) >= steps[-1]
    assert all("model" in run.load(step) for step in steps)
    assert contents(folder) == before


def test_the_best_and_the_named_weights_load_with_their_tie(copy):
    folder = copy("killed")
    for which, checkpoint in {"warm": "000002-step-3", "best": "000005-step-9-best", "last": "000006-step-12"}.items():
        sl.load(folder, which, model=(model := varied.Net()))
        stored = load_file(folder / "checkpoints" / checkpoint / "model.safetensors")
        assert all(torch.equal(model.state_dict()[key], value) for key, value in stored.items())
        state = sl.read_run(folder).load(which)["model"]
        assert "head.weight" not in stored and state["head.weight"] is state["embed.weight"]


def test_a_killed_run_resumes_to_the_end_that_the_release_gave(copy):
    folder = copy("killed")
    varied.train(folder)
    assert_ends_like_the_release(folder, "killed")
    run = sl.read_run(folder)
    assert [start["step"] for start in run.starts] == [0, varied.SAVED_AT]
    assert run.history[:13] == sl.read_run(FOLDERS / "killed").history[:13]
    state = run.checkpoints[-1].read_rest()["state"]["values"]
    assert state["seen"] == [row["exact/samples"] for row in run.history if "exact/samples" in row]


def test_each_kind_of_value_comes_back_as_the_release_stored_it(copy):
    state = sl.read_run(copy("killed")).checkpoints[-1].read_rest()["state"]["values"]
    assert_same(state["oddments"], varied.oddments())


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sharded_run_resumes_on_as_many_ranks_or_on_one(copy, ranks):
    folder = copy("sharded")
    if ranks == 1:
        sharded.train(folder)
    else:
        run_ranks(ranks, [sys.executable, sharded.__file__, str(folder)])
    assert [start["step"] for start in sl.read_run(folder).starts] == [0, 6]
    assert_ends_like_the_release(folder, "sharded")


def test_a_finished_run_stays_finished_and_trains_nothing(copy, capsys):
    folder = copy("finished")
    before = contents(folder)
    sharded.train(folder)
    assert "already finished, at step 12" in capsys.readouterr().err
    assert contents(folder) == before


def test_the_image_command_continues_its_stopped_run_and_refuses_a_new_setting(copy, capsys):
    folder = copy("image")
    command, before = [*IMAGE, "--folder", str(folder)], contents(folder)
    assert main([*command, "--mixup", "0.5"]) == 1
    assert "mixup" in capsys.readouterr().err
    assert contents(folder) == before
    assert main(command) == 0
    assert [start["step"] for start in sl.read_run(folder).starts] == [0, 19]
    # Rounding alone decides a close vote, and the keys' bias, whose true gradient is zero and which Adam scales up.
    by_rounding = ["acc", "val/acc", "test/acc", "layers.0.self_attn.in_proj_bias"]
    assert_ends_like_the_release(folder, "image", skip=by_rounding)
