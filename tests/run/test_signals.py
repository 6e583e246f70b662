import os
import signal
import threading
import time

import nbformat
import pytest
import torch
from nbclient import NotebookClient
from support.processes import command, read_until, run_to_end, started
from support.runs import assert_same_run, killed, quiet_run, train

import steadyloop as sl
from steadyloop.errors import Stopped


def count(folder, signals=(), at=3):
    with quiet_run(folder) as run:
        total = torch.zeros(1)
        run.track(total=total)
        for step in run.steps(6):
            for number in signals if step == at else ():
                signal.raise_signal(number)
            total += torch.rand(1)
            run.log(total=total)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
@pytest.mark.parametrize("at", [3, 5], ids=["mid-loop", "last step"])
def test_a_signal_finishes_the_step_saves_and_exits_with_its_code(folder, reference, number, at):
    handler = signal.getsignal(number)
    with pytest.raises(Stopped) as caught:
        count(folder, [number], at)
    assert caught.value.code == 128 + number
    assert isinstance(caught.value, KeyboardInterrupt) == (number == signal.SIGINT)
    assert signal.getsignal(number) == handler
    view = sl.read_run(folder)
    assert (view.status, view.checkpoints[-1].step) == ("stopped", at + 1)
    count(reference)
    count(folder)
    assert_same_run(folder, reference)


def test_a_second_ctrl_c_leaves_at_once_without_saving(folder):
    with pytest.raises(KeyboardInterrupt):
        count(folder, [signal.SIGINT] * 2)
    assert (sl.read_run(folder).status, sl.read_run(folder).checkpoints) == ("stopped", [])


def test_with_nothing_to_save_a_signal_ends_the_run_at_once(folder):
    with pytest.raises(Stopped), quiet_run(folder):
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("the set-up went on")


def test_a_script_that_catches_ctrl_c_has_stopped_and_not_finished(folder):
    with quiet_run(folder) as run, pytest.raises(KeyboardInterrupt):
        for _ in run.steps(5):
            signal.raise_signal(signal.SIGINT)
    assert sl.read_run(folder).status == "stopped"


def test_sigterm_to_the_whole_process_group_saves_and_leaves_no_worker(folder, reference):
    options = ("--epochs", 12, "--save-every", 1000)
    run_to_end(command("crash_me.py", reference, *options))
    with started(command("crash_me.py", folder, *options)) as process:
        assert read_until(process, "step ", 3)
        os.killpg(process.pid, signal.SIGTERM)
        output = process.communicate()[0]
        assert process.returncode == 128 + signal.SIGTERM
        assert "Traceback" not in output
        with pytest.raises(ProcessLookupError):
            for _ in range(100):
                os.killpg(process.pid, 0)
                time.sleep(0.05)
    view = sl.read_run(folder)
    assert view.checkpoints[-1].step == view.history[-1]["step"] >= 3
    run_to_end(command("crash_me.py", folder, *options))
    assert_same_run(folder, reference)


def test_a_run_works_in_a_second_thread(folder, reference):
    train(reference)
    thread = threading.Thread(target=lambda: (killed(train, folder, 7), train(folder)))
    thread.start()
    thread.join()
    assert_same_run(folder, reference)


def test_a_run_needs_neither_sigusr1_nor_links(folder, reference, monkeypatch):
    train(reference)
    monkeypatch.delattr(signal, "SIGUSR1")
    for name in ("symlink", "link"):
        monkeypatch.delattr(os, name)
    killed(train, folder, 7)
    train(folder)
    assert_same_run(folder, reference)


CELL = """
with sl.Run({folder!r}) as run:
    total = torch.zeros(1)
    run.track(total=total)
    for step in run.steps(6):
        if step == 3 and interrupts:
            os.kill(os.getpid(), interrupts.pop())
        total += torch.rand(1)
        run.log(total=total)
"""


def test_in_a_notebook_an_interrupted_cell_continues_when_it_is_run_again(folder, reference):
    count(reference)
    cell = CELL.format(folder=str(folder))
    sources = [
        "import os, signal, torch, steadyloop as sl; interrupts = [signal.SIGINT]",
        cell,
        cell,
        "assert signal.getsignal(signal.SIGINT) is signal.default_int_handler",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    NotebookClient(notebook, timeout=120, allow_errors=True).execute()
    raised = [[out.ename for out in cell.outputs if out.output_type == "error"] for cell in notebook.cells]
    assert raised == [[], ["KeyboardInterrupt"], [], []]
    assert sl.read_run(folder).starts[-1]["step"] == 4
    assert_same_run(folder, reference)
