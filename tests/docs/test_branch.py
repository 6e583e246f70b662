"""The page on branching, followed to the letter: its script as a real process, and each command with its output."""

import re
import shlex
import sys
from pathlib import Path

from support.manual import PYTHON, ROOT, blocks_of
from support.processes import run_to_end
from support.runs import logged

import steadyloop as sl
from steadyloop.cli import main

PAGE = ROOT / "docs/branch.md"


def test_a_cooldown_from_a_fork_does_what_the_page_says(tmp_path, monkeypatch, capsys, forked):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(blocks_of(PAGE, PYTHON)[0].text)
    for block in blocks_of(PAGE, ["console"]):
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block.text, re.MULTILINE):
            program, *words = shlex.split(command)
            if program == "steadyloop":
                assert main(words) == 0 or words[0] == "diff"
            output = capsys.readouterr().out if program == "steadyloop" else run_to_end([sys.executable, *words])
            assert shown.replace("...", str(tmp_path)) in output, output
    rates = logged("runs/cool-600", "lr")
    assert rates[:601] == [0.03] * 601
    assert rates[600:] == [0.03 * min(1, left / 100) for left in range(100, 0, -1)]
    losses = {run.folder.name: run.last["val/loss"] for run in sl.list_runs("runs")}
    assert max(losses["cool-600"], losses["cool-850"]) < losses["main"]
