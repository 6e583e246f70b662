"""The reinforcement-learning example resumes exactly, in mid-episode and with a buffer that has wrapped around."""

import signal
from pathlib import Path

import pytest
from support.processes import command, run_to_end, started
from support.runs import assert_same_run, logged

import steadyloop as sl

pytestmark = pytest.mark.usefixtures("forked")
DQN = Path(__file__).parent.parent.parent / "examples" / "dqn.py"
SMALL = {"steps": 90, "warm_up": 20, "explore": 60, "capacity": 32, "batch_size": 8, "sync_every": 5}


@pytest.fixture(autouse=True)
def small(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    Path("small.py").write_text(f"import runpy, sys\nsys.argv += {flags}\nrunpy.run_path({str(DQN)!r})\n")


def test_it_gives_the_same_bits_after_kills_and_diff_agrees():
    run_to_end(command("kill_once.py", "small.py", "on"))
    Path("runs/dqn").rename("unbroken")
    for _ in range(2):
        with started(command("kill_once.py", "small.py", "kill")) as process:
            output = process.communicate()[0]
        assert process.returncode == -signal.SIGKILL, output
    assert "warning" not in run_to_end(command("kill_once.py", "small.py", "on"))

    assert_same_run("runs/dqn", "unbroken")
    assert sl.diff_runs("runs/dqn", "unbroken").equal
    assert sl.read_run("runs/dqn").starts[-1]["check"] == "confirmed"
    assert len(logged("runs/dqn", "episode_return")) > 2


def test_it_passes_verify_past_its_warm_up():
    verdict = sl.verify(command(Path("small.py").resolve()), 6)
    assert verdict, verdict
    assert not verdict.untracked
    assert not verdict.notes
    assert max(verdict.kills)[0] > SMALL["warm_up"]
