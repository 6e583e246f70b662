"""The quick start, followed to the letter: its script as a real process, with no prelude, and each command."""

import shlex
import sys
from pathlib import Path

import pytest
from support.manual import PYTHON, ROOT, SHELL, blocks_of
from support.processes import read_until, run_to_end, started

import steadyloop as sl
from steadyloop.cli import main

PAGE = ROOT / "docs/quick-start.md"


@pytest.fixture
def script(tmp_path, monkeypatch, forked):
    monkeypatch.chdir(tmp_path)
    (block,) = blocks_of(PAGE, PYTHON)
    Path("train.py").write_text(block.text)
    return Path("train.py")


def test_the_quick_start_does_what_it_says(script, capsys):
    said = {}
    for command in [line for block in blocks_of(PAGE, SHELL) if not block.excuse for line in block.commands()]:
        words = [sys.executable if word == "python" else word for word in shlex.split(command, comments=True)]
        if words[0] == "steadyloop":
            assert main(words[1:]) == 0, command
            said[words[1]] = capsys.readouterr().out
        elif "# kill this one" in command:
            with started(words) as process:
                while read_until(process, "val/acc") and not sl.read_run("runs/killed").checkpoints:
                    pass
                process.kill()
            assert sl.read_run("runs/killed").status == "crashed"
        else:
            run_to_end(words)

    killed = sl.read_run("runs/killed")
    assert 0 < killed.starts[1]["step"] < killed.history[-1]["step"]
    assert killed.history[-1]["val/acc"] > 0.95
    assert f"It answers `{said['diff'].splitlines()[-1]}`" in PAGE.read_text(encoding="utf-8")
    assert said["verify"].startswith("exact")
    assert said["ls"].count("finished") == 2
    assert "unbroken" in Path("report.html").read_text(encoding="utf-8")


def test_verify_names_the_optimizer_that_the_reader_takes_out(script):
    script.write_text(script.read_text().replace(", opt=opt", ""))
    verdict = sl.verify([sys.executable, "train.py", "runs/check"], steps=8)
    assert verdict.outcome == "resume differs"
    assert "optimizer `opt`" in verdict.causes[0]
