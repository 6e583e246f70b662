"""The console when its output is a file or a pipe."""

import io
import os
import subprocess
import sys

import pytest

import steadyloop as sl
from steadyloop.trackers.console import Console
from steadyloop.trackers.progress import Progress


def play(updates, progress=True):
    """Feed a console the progress given for each second."""
    console = Console(progress, clock=iter(updates).__next__)
    for update in updates.values():
        console.update(update)
    return console


def test_a_log_file_gets_one_plain_line_soon_and_then_one_every_half_minute(capsys):
    play({second: Progress(second, rows=[{"loss": 0.5}]) for second in range(70)})
    out, err = capsys.readouterr()
    assert [line.split(" | ")[0] for line in err.splitlines()] == ["step 1", "step 31", "step 61"]
    assert out == "" and "\x1b" not in err and "\r" not in err


def test_speed_and_eta_after_a_resume_count_only_this_process(capsys):
    first = Progress(900, 8, 10, 0, 100, 0.8, samples=64, data_seconds=3.0)
    later = Progress(950, 8, 10, 50, 100, 0.85, 20_064, 5.5, [{"loss": 1.0}, {"loss": 2.0}], 3 * 2**30)
    play({100: first, 110: later})
    assert capsys.readouterr().err == (
        "epoch 9/10  batch  50/100  step 950 | 85%  ETA 0:30 | loss 1.5 | "
        "2k samples/s  data wait 25%  peak GPU 3.0 GiB\n"
    )


def test_a_loop_without_samples_or_an_end_shows_steps_and_elapsed_time(capsys):
    play({0: Progress(0), 10: Progress(50)})
    assert capsys.readouterr().err.startswith("step 50 | 0:10 elapsed | 5 steps/s  peak RAM ")


def test_values_follow_the_recent_steps_and_a_rare_one_stays(capsys):
    rows = [{"loss": 100.0, "rare": 7.0}, *[{"loss": 100.0}] * 5000, *[{"loss": 1.0}, {"loss": 3.0}] * 10]
    play({0: Progress(0), 1: Progress(len(rows), rows=rows)})
    assert "| loss 2  rare 7 |" in capsys.readouterr().err


def test_a_score_logged_once_an_epoch_is_not_averaged_with_older_ones(capsys):
    rows = [{"val/acc": 0.5}, *[{"loss": 1.0}] * 5, {"val/acc": 0.9}]
    play({0: Progress(0), 1: Progress(5, rows=rows)})
    assert "| val/acc 0.9  loss 1 |" in capsys.readouterr().err


def test_each_loop_leaves_one_summary_of_its_own(capsys):
    console = Console(clock=iter([0, 0.5]).__next__)
    console.end_loop()
    for step, name in enumerate(["first", "second"]):
        console.update(Progress(step, rows=[{name: float("nan")}]))
        console.end_loop()
        console.end_loop()
    lines = [line.split(" | ")[:2] for line in capsys.readouterr().err.splitlines()]
    assert lines == [["reached step 0", "first nan"], ["reached step 1", "second nan"]]


def test_an_evaluation_is_one_line_and_names_stay_text(capsys):
    Console().evaluation(34, 1, {"val/acc": 0.97222, "[red]a\x1b[2J\nb": 1})
    Console().evaluation(34, None, {"test/acc": 0.5})
    assert capsys.readouterr().err.splitlines() == [
        r"epoch 2  step 34 | val/acc 0.9722  [red]a\x1b[2J\nb 1",
        "step 34 | test/acc 0.5",
    ]


def test_without_progress_only_notices_and_prints_are_shown(capsys):
    console = play({0: Progress(0), 60: Progress(1)}, progress=False)
    console.evaluation(1, 0, {"val/acc": 1.0})
    console.end_loop()
    console.print("a", 1, sep="-", end="!")
    console.close()
    console.say("two\nlines \x1b[31m", "warning")
    assert capsys.readouterr() == ("a-1!", "steadyloop: warning: two\n  lines \\x1b[31m\n")


def test_trouble_with_a_file_of_the_users_own_is_not_hidden():
    file = io.StringIO()
    Console().print("result", file=file)
    assert file.getvalue() == "result\n"
    file.close()
    with pytest.raises(ValueError, match="closed"):
        Console().print("lost", file=file)


def test_an_ascii_only_stream_gets_escapes(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", stream)
    monkeypatch.setattr(sys, "stderr", stream)
    Console().print("\u03b1")
    Console().evaluation(1, None, {"\u03b2": 1})
    assert stream.buffer.getvalue() == b"\\u03b1\nstep 1 | \\u03b2 1\n"


def test_a_closed_pipe_does_not_end_the_script_and_plain_output_needs_neither_rich_nor_torch():
    script = """
import sys
from steadyloop.trackers.console import Console, Progress
console = Console()
console.print("x" * 100_000)
console.update(Progress(1))
console.say("notice")
console.end_loop()
print("the script's own", flush=True)
sys.exit(3 if {"rich", "torch"} & set(sys.modules) else 0)
"""
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        assert subprocess.run([sys.executable, "-c", script], stdout=pipe, stderr=pipe).returncode == 0


@pytest.mark.parametrize("batches", [0, 3])
@pytest.mark.parametrize("pause", [0, 1000], ids=["always due", "never due"])
def test_the_closing_line_of_a_run_has_the_values_that_were_logged_last(folder, capsys, monkeypatch, batches, pause):
    monkeypatch.setattr("steadyloop.run.recorder._SECONDS_BETWEEN_DISPLAYS", pause)
    monkeypatch.setattr("steadyloop.run.coordinator.SECONDS_ON_CPU", 1000)
    with sl.Run(folder) as run:
        for epoch in run.epochs(3):
            for _ in run.steps(batches):
                run.log(loss=run.step)
            run.log(score=10 * (epoch + 1))
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("reached")]
    assert line.split(" | ")[1] == "loss 8  " * bool(batches) + "score 30"
