"""The console on a real pseudo-terminal, as an independent terminal emulator shows it."""

import contextlib
import os
import struct
import subprocess
import sys

import pyte
import pytest

fcntl = pytest.importorskip("fcntl")
termios = pytest.importorskip("termios")

SETUP = """
import itertools, logging, os, sys
from steadyloop.trackers.console import Console, Progress
logging.basicConfig(format="%(message)s")
console = Console(clock=itertools.count().__next__)
def update(step, row={"loss": 0.25}):
    console.update(Progress(step, 2, 10, step, 50, step / 100, 1500 * step, step / 10, [row], 2**30))
update(24)
update(25)
"""
BAR = [
    "epoch 3/10  batch 25/50  step 25  ━━━━━━━─────────────────────  25%  ETA 1:15",
    "loss 0.25",
    "1.5k samples/s  data wait 10%  peak GPU 1.0 GiB",
]


def on_terminal(script, columns=80, rows=24, stdout=None, **env):
    """Run the script and return every line that the terminal holds at its end, scrolled away or not."""
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
    env = {**os.environ, "TERM": "xterm", "PYTHONIOENCODING": "utf-8", **env}
    screen = pyte.HistoryScreen(columns, rows, history=1000)
    stream = pyte.ByteStream(screen)
    command = [sys.executable, "-c", SETUP + script]
    with subprocess.Popen(command, stdout=stdout or theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # Linux reports the end of a terminal's output as an error.
            while data := os.read(ours, 65536):
                stream.feed(data)
    os.close(ours)
    scrolled = ["".join(line[x].data for x in range(columns)) for line in screen.history.top]
    text = "\n".join(line.rstrip() for line in [*scrolled, *screen.display]).rstrip()
    assert process.returncode == 0, text
    assert not screen.cursor.hidden
    return text.splitlines()


def test_the_bar_shows_every_figure_within_80_columns():
    assert on_terminal("") == ["", *BAR]


def test_output_of_any_origin_scrolls_above_one_whole_bar():
    script = """
for n in range(5):
    print("builtin", n)
    console.print("ours", n)
    logging.warning("logged %d", n)
    print("partial", end=" ", flush=True)
    update(25)
    print(n)
    os.write(1, b"raw %d\\n" % n)
    update(25)
console.say("[bold]notice")
"""
    lines = on_terminal(script, rows=8)
    expected = [f"{word} {n}" for n in range(5) for word in ("builtin", "ours", "logged", "partial", "raw")]
    assert lines[:-3] == [*expected, "steadyloop: [bold]notice", ""]
    assert lines[-3].startswith("epoch 3/10") and lines[-2] == "loss 0.25"


def test_a_line_that_the_script_rewrites_itself_survives():
    script = "print('1 of 2', end='\\r'); update(26); print('2 of 2', end='\\r'); print(); console.close()"
    assert on_terminal(script) == ["2 of 2"]


def test_prints_stay_on_a_redirected_stdout_without_escape_codes(tmp_path):
    with (tmp_path / "out").open("wb") as out:
        assert on_terminal("print('a'); console.print('b')", stdout=out) == ["", *BAR]
    assert (tmp_path / "out").read_bytes() == b"a\nb\n"


def test_a_forked_worker_prints_cleanly_and_never_draws():
    script = """
if os.fork() == 0:
    print("one\\ntwo")
    update(99)
    console.end_loop()
    os._exit(0)
os.wait()
"""
    assert on_terminal(script) == ["one", "two"]


def test_the_end_of_a_loop_leaves_one_line_and_the_streams_as_they_were():
    script = """
import threading
assert threading.active_count() == 1
console.end_loop()
update(26)
console.close()
console.close()
assert "write" not in {*vars(sys.stdout), *vars(sys.stderr)} and sys.stdout is sys.__stdout__
print("after")
"""
    summary, after = on_terminal(script)
    assert summary == "reached step 25 in 0:01 | loss 0.25 | 1.5k samples/s  data wait 10%"
    assert after == "after"


@pytest.mark.parametrize("columns", [12, 30, 50, 80])
def test_many_long_names_never_wrap_on_a_narrow_terminal(columns):
    script = "update(26, {'\\u640d' * 60 + '/end': 1, **{f'name{n}': n for n in range(300)}})"
    lines = on_terminal(script, columns=columns)
    assert len(lines) == 5 and lines[1].startswith("epoch 3/10")
    assert lines[2] == "loss 0.25" and lines[3].endswith(" more")


def test_markup_and_escape_codes_in_a_name_stay_text():
    assert on_terminal("update(26, {'[/red]\\x1b[2J:smile:': 1})")[2] == r"loss 0.25  [/red]\x1b[2J:smile: 1"


def test_an_ascii_terminal_gets_an_ascii_bar():
    lines = on_terminal("update(25, {'\\u03b1': 1}); print('x')", PYTHONIOENCODING="ascii")
    assert "#######-----" in lines[2] and lines[3] == r"loss 0.25  \u03b1 1"


def test_an_evaluation_has_its_own_line_and_stays_out_of_the_bar():
    lines = on_terminal("console.evaluation(25, 2, {'val/acc': 0.5}); update(25, {'val/acc': 0.5})")
    assert (lines[0], lines[3]) == ("epoch 3  step 25 | val/acc 0.5", "loss 0.25")


def test_a_notice_clears_the_bar_that_a_killed_run_left():
    script = "del sys.stdout.write, sys.stderr.write; Console().say('one\\ntwo')"
    assert on_terminal(script) == ["steadyloop: one", "  two"]


def test_a_dumb_terminal_gets_plain_lines():
    (line,) = on_terminal("", columns=200, TERM="dumb")
    assert line.startswith("epoch 3/10  batch 25/50  step 25 | 25%")
