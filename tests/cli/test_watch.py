import contextlib
import fcntl
import json
import os
import pty
import re
import select
import shutil
import signal
import struct
import subprocess
import sys
import termios
import time

import pyte
import pytest
from rich.cells import cell_len
from support.runs import killed, quiet_run, train

from steadyloop.analysis.watching import curves, following
from steadyloop.analysis.watching.following import Watcher
from steadyloop.analysis.watching.screen import draw
from steadyloop.cli import main
from steadyloop.folder import history
from steadyloop.folder.heartbeat import Beat


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    killed(train, folder := tmp_path_factory.mktemp("watch") / "run", 9, maximize="val/acc")
    train(folder, maximize="val/acc")
    return folder


@pytest.fixture(autouse=True)
def _search_at_each_update(monkeypatch):
    monkeypatch.setattr(following, "SECONDS_BETWEEN_SEARCHES", 0)


def view(watcher, width=100, height=None, encoding="utf-8"):
    watcher.update()
    return [line.text for line in draw(watcher.runs, watcher.folder, width, height, encoding)]


def append(folder, steps, **values):
    with (folder / history.NAME).open("a") as file:
        file.writelines(json.dumps({"step": step, **values}) + "\n" for step in steps)


def test_a_live_run_is_drawn_in_a_terminal_without_torch_until_ctrl_c(tmp_path):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 10, 70, 0, 0))
    stream = pyte.ByteStream(screen := pyte.Screen(70, 10))
    code = "import sys; from steadyloop.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    environment = {name: x for name, x in os.environ.items() if name not in ("COLUMNS", "LINES")}
    environment |= {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    command = [sys.executable, "-c", code, "watch", tmp_path, "--interval", "0.1"]
    wanted = r"(?s)1 running.*live +running +\d+ +step \d+/20000 +\d+% +[█▁]{10} +\d+:\d\d.*loss\\x1b\[2J \S+ █.*▁"
    with contextlib.ExitStack() as stack, quiet_run(tmp_path / "live") as run:
        process = stack.enter_context(subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment))
        for cleanup in (lambda: os.close(ours), lambda: os.close(theirs), process.kill):
            stack.callback(cleanup)
        for index in run.steps(20000):
            run.log({"loss\x1b[2J": -index})
            if select.select([ours], [], [], 0.002)[0]:
                stream.feed(os.read(ours, 1 << 16))
                if re.search(wanted, "\n".join(screen.display)):
                    break
        assert re.search(wanted, "\n".join(screen.display))
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0


def test_with_no_terminal_the_view_is_printed_once_as_plain_text(original, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    assert main(["watch", str(original.parent)]) == 0
    _, header, row, below = capsys.readouterr().out.splitlines()
    assert header.split() == ["run", "status", "step", "progress", "resume", "best"]
    assert row.split()[:6] == ["run", "finished", "15", "epoch", "3/3", "confirmed"]
    assert re.fullmatch(r"  loss \S+ [▁-█]{15}  val/acc \S+ [▁-█]{3}  val/loss \S+ [▁-█]{3}", below)
    assert main(["watch", str(original / "absent")]) == main(["watch", str(original), "--interval", "nan"]) == 1


def test_runs_that_appear_stall_fail_and_go_are_noticed(tmp_path):
    (root := tmp_path / "runs").mkdir()
    watcher = Watcher(root, 4)
    assert "no runs yet" in view(watcher)[0]
    with pytest.raises(ValueError, match="bad"), quiet_run(root / "a") as run:
        stalled = json.dumps(Beat(7, time.time() - 700, time.time() - 1)).encode()
        while "no step for 11:4" not in "\n".join(shown := view(watcher)):  # The run's own first beat may come later.
            run._session._storage.folder.lock.publish(stalled)
        assert shown[2].split() == ["a", "stalled", "7"]
        raise ValueError("bad \x07batch")
    assert view(watcher)[3] == "  ValueError: bad \\x07batch"
    shutil.rmtree(root)
    assert len(view(watcher)) == 1


def test_many_runs_fit_any_terminal_and_long_names_keep_what_differs(original, tmp_path):
    for index in range(12):
        shutil.copytree(original, tmp_path / f"a-long-start-of-a-name-{index:02}-and-a-long-end-of-the-name-学习")
    watcher = Watcher(tmp_path, 4)
    for width in (0, 1, 12, 40, 200):
        for height in (1, 3, 8, 20):
            lines = view(watcher, width, height)
            assert len(lines) <= height
            assert max(map(cell_len, lines)) <= width
    _, _, *rows, last = view(watcher, 40, 8, "ascii")
    assert (len({row.split()[0] for row in rows}), last[:10]) == (5, "and 7 more")
    assert all(line.isascii() for line in view(watcher, encoding="ascii"))


def test_only_new_rows_are_read_also_with_no_digest_and_a_cut_is_noticed(original, tmp_path, monkeypatch):
    folder = shutil.copytree(original, tmp_path / "run")
    before = (folder / history.NAME).read_bytes()
    append(folder, range(16, 10_000), loss=5.0)
    append(folder, [10_000], **{"val/acc": 2.0})
    append(folder, range(10_001, 20_000), loss=5.0)
    (run,) = (watcher := Watcher(tmp_path, 4)).runs
    assert curves.SPANS / 2 <= len(run.curves()["loss"]) <= curves.SPANS
    assert run.curves()["val/acc"][-1] == (10_000, 2.0)
    sizes, skim = [], history.skim_lines
    monkeypatch.setattr(history, "skim_lines", lambda data: sizes.append(len(data)) or skim(data))
    append(folder, [20_000], loss=3.0)
    view(watcher)
    assert (run.summary.best, run.summary.last["loss"], run.curves()["loss"][-1]) == (2, 3, (20_000, 3))
    assert sum(sizes) < 200
    (folder / history.NAME).write_bytes(before)
    append(folder, range(16, 30_000), loss=-1.0)
    view(watcher)
    assert run.summary.best < 2
    assert {value for step, value in run.curves()["loss"] if step > 15} == {-1}
