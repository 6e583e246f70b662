import sys

import pytest

import steadyloop as sl
from steadyloop.cli import main
from steadyloop.cli.sweep import read_space
from steadyloop.tuning.summary import read_sweep

SCRIPT = """
import steadyloop as sl

def train(params, folder):
    with sl.Run(folder, params, maximize="score", progress=False) as run:
        run.log(score=params["x"])
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "swept.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("swept", None)


def sweep(target, *space):
    return main(["sweep", target, "--space", *space, "--folder", "runs", "--trials", "3"])


@pytest.mark.parametrize("target", ["swept.py:train", "swept:train"])
def test_the_command_sweeps_a_function_and_prints_the_ranking(target, capsys):
    assert sweep(target, "x=pow2:2..8") == 0
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == ["x", "8", "4", "2"]
    assert read_sweep("runs").best.params == {"x": 8}


def test_a_space_reads_the_same_from_flags_and_from_a_file(tmp_path):
    text = (
        "lr: {log_range: [1e-4, 0.1]}\r\ndrop: {range: [0.0, 0.5]}\r\nopt: [no, 2, true]\r\nw: {powers_of_two: [2, 8]}"
    )
    (tmp_path / "space.yaml").write_bytes(text.encode("utf-8-sig"))
    expected = {"lr": sl.log_range(1e-4, 0.1), "drop": (0.0, 0.5), "opt": ["no", 2, True], "w": sl.powers_of_two(2, 8)}
    assert read_space(["space.yaml"]) == expected
    assert read_space(["lr=log:1e-4..0.1", "drop=0.0..0.5", "opt=no,2,true", "w=pow2:2..8"]) == expected


@pytest.mark.parametrize(
    ("target", "space", "message"),
    [
        ("swept.py", "x=1", "names no function"),
        ("missing.py:train", "x=1", "Check the path"),
        ("missing.module:train", "x=1", "no module"),
        ("swept.py:fit", "x=1", "no function 'fit'"),
        ("swept.py:train", "x=log:1", "Cannot read 'x=log:1'"),
        ("swept.py:train", "missing.yaml", "missing.yaml"),
        ("swept.py:train", "y=1..9", "Every trial failed. The last: KeyError"),
    ],
)
def test_mistakes_end_the_command_with_a_message(target, space, message, capsys):
    assert sweep(target, space) == 1
    assert message in capsys.readouterr().err
