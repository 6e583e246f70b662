import contextlib
import os
import signal
import socket

import pytest
import torch
from support.processes import command, started
from support.runs import assert_same_run, quiet_run

import steadyloop as sl
from steadyloop.distributed.launch import detect
from steadyloop.distributed.slurm import requeue
from steadyloop.errors import RequeueError, Stopped

ARRAY_TASK = {"SLURM_JOB_ID": "100", "SLURM_ARRAY_JOB_ID": "100", "SLURM_ARRAY_TASK_ID": "2"}


@pytest.fixture
def scontrol(tmp_path, monkeypatch):
    """Be task 2 of array 100. Calling this installs an scontrol, and returns the file that lists its calls."""
    programs, calls = tmp_path / "bin", tmp_path / "calls"
    programs.mkdir()
    calls.touch()
    for name, value in (ARRAY_TASK | {"PATH": str(programs)}).items():
        monkeypatch.setenv(name, value)

    def install(body=""):
        (programs / "scontrol").write_text(f'#!/bin/sh\nPATH={os.defpath}\necho "$@" >> "{calls}"\n{body}\n')
        (programs / "scontrol").chmod(0o755)
        return calls

    return install


def count(folder, *signals, **options):
    with quiet_run(folder, **options) as run:
        total = torch.zeros(1)
        run.track(total=total)
        for step in run.steps(6):
            for number in signals if step == 3 else ():
                signal.raise_signal(number)
            total += torch.rand(1)
            run.log(total=total)


def test_the_time_limit_requeues_one_array_task_once_after_the_save(folder, reference, tmp_path, scontrol):
    # Like the real one, it has the job terminated at once.
    calls = scontrol(f'cp -r "{folder}" "{tmp_path}/seen"; kill -TERM {os.getpid()}')
    with pytest.raises(Stopped) as caught:
        count(folder, signal.SIGUSR1, signal.SIGUSR1)
    assert caught.value.code == 128 + signal.SIGUSR1
    assert sl.read_run(tmp_path / "seen").checkpoints[-1].step == 4
    assert "Requeued SLURM job 100_2" in (folder / "log.txt").read_text()
    count(folder)
    count(reference)
    assert_same_run(folder, reference)
    assert calls.read_text() == "requeue 100_2\n"


@pytest.mark.parametrize(
    ("body", "cause"), [(None, "not on PATH"), ("echo Access denied >&2; exit 1", "Access denied")]
)
def test_a_failed_requeue_is_reported_and_keeps_the_checkpoint(folder, reference, scontrol, capfd, body, cause):
    if body:
        scontrol(body)
    with pytest.raises(Stopped):
        count(folder, signal.SIGUSR1)
    for report in ("".join(capfd.readouterr()), (folder / "log.txt").read_text()):
        assert cause in " ".join(report.split())
        assert "scontrol requeue 100_2" in " ".join(report.split())
    view = sl.read_run(folder)
    assert (view.status, view.checkpoints[-1].step) == ("stopped", 4)
    count(folder)
    count(reference)
    assert_same_run(folder, reference)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_cancelled_job_saves_and_stays_cancelled(folder, scontrol, number):
    calls = scontrol()
    with pytest.raises(Stopped):
        count(folder, number)
    assert sl.read_run(folder).checkpoints[-1].step == 4
    assert calls.read_text() == ""


def test_a_requeued_job_continues_although_its_command_says_fresh(folder, scontrol, monkeypatch):
    scontrol()
    with pytest.raises(Stopped):
        count(folder, signal.SIGUSR1, fresh=True)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    count(folder, fresh=True)
    assert sl.read_run(folder).starts[-1]["step"] == 4


def test_a_plain_job_is_requeued_by_its_id_and_nothing_is_outside_slurm(scontrol):
    calls = scontrol()
    assert requeue({"PATH": os.environ["PATH"]}) is None
    assert "job 7" in requeue({"PATH": os.environ["PATH"], "SLURM_JOB_ID": "7"})
    assert calls.read_text() == "requeue 7\n"


@pytest.mark.parametrize("task", ["", "1-3"])
def test_an_unclear_task_id_never_requeues_the_whole_array(scontrol, task):
    calls = scontrol()
    with pytest.raises(RequeueError, match="SLURM_ARRAY_TASK_ID"):
        requeue(os.environ | {"SLURM_ARRAY_TASK_ID": task})
    assert calls.read_text() == ""


def test_a_controller_that_does_not_answer_is_given_up(scontrol):
    scontrol("exec sleep 600")
    with pytest.raises(RequeueError, match=r"no answer.*scontrol requeue 100_2"):
        requeue(timeout=0.2)


def step_with_a_free_port():
    for job in range(os.getpid(), os.getpid() + 50):
        step = {"JOB_ID": job, "STEP_ID": 0, "STEP_NUM_TASKS": 2, "STEP_NODELIST": "node1", "PROCID": 0, "LOCALID": 0}
        env = {f"SLURM_{name}": str(value) for name, value in step.items()}
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", detect(env).port)):
            return env
    raise AssertionError("no port is free")


def test_two_processes_train_as_one_job_with_only_the_variables_of_srun(folder):
    step = os.environ | step_with_a_free_port()
    with contextlib.ExitStack() as stack:
        envs = [step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
        tasks = [stack.enter_context(started(command("outlast_limit.py", folder), env=env)) for env in envs]
        outputs = [task.communicate()[0] for task in tasks]
    assert [task.returncode for task in tasks] == [0, 0], outputs
    assert all(f"rank {rank} of 2" in output for rank, output in enumerate(outputs))
    view = sl.read_run(folder)
    assert (view.status, len(view.starts), view.checkpoints[-1].step) == ("finished", 1, 80)
