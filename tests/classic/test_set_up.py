import binascii
import builtins
import logging
import os
import re
from argparse import Namespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.classic_cases import cases

from steadyloop.classic import ranks
from steadyloop.classic.logs import get_logger
from steadyloop.errors import UsageError

STAMP = r"\d\d/\d\d/\d{4} \d\d:\d\d:\d\d [AP]M"
BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"}


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(builtins, "print", print)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    kept = {k: v for k, v in os.environ.items() if not re.match("SLURM_|MASTER_|(LOCAL_)?RANK|WORLD_SIZE", k)}
    root = logging.getLogger()
    level = root.level
    with mock.patch.dict(os.environ, kept, clear=True):
        yield
    get_logger(None, 1)
    root.handlers[:] = [handler for handler in root.handlers if handler.name != "steadyloop.classic"]
    root.setLevel(level)


@pytest.fixture
def cluster(monkeypatch):
    """Stands in for GPUs, peers and fixed ports. test_two_ranks.py joins real groups."""

    def pretend(env, gpus=0):
        os.environ.update(env)
        calls = mock.Mock()
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "set_device", calls.set_device)
        monkeypatch.setattr(dist, "init_process_group", calls.join)
        monkeypatch.setattr(dist, "barrier", calls.barrier)
        return calls

    return pretend


@cases("get_rank")
def test_queries_meet_the_contract(case):
    assert {name: getattr(ranks, name)() for name in case["expected"]} == case["expected"]


@cases("setup_for_distributed")
def test_silencing_meets_the_contract(case, capsys):
    for is_master in case["inputs"]["calls"]:
        ranks.setup_for_distributed(is_master)
    print("a")
    print("b", force=True)
    assert capsys.readouterr().out == case["expected"]


@cases("init_distributed_mode")
def test_joining_meets_the_contract(case, cluster, capsys):
    cluster(case["inputs"]["env"], case["inputs"]["gpus"])
    args = Namespace(**case["inputs"]["args"])
    ranks.init_distributed_mode(args)
    assert {"args": vars(args), "stdout": capsys.readouterr().out} == case["expected"]


@cases("ddp_setup")
def test_ports_meet_the_contract(case, cluster):
    cluster({})
    ranks.ddp_setup(**case["inputs"])
    assert {name: os.environ[name] for name in case["expected"]} == case["expected"]


@cases("get_logger")
def test_logging_meets_the_contract(case, capsys, caplog, tmp_path):
    logger = get_logger(case["inputs"]["filename"], case["inputs"]["local_rank"])
    logger.info(case["inputs"]["info"])
    file = tmp_path / "a.log"
    assert case["expected"] == {
        "is_root": logger is logging.getLogger(),
        "stderr": re.sub(STAMP, "<time>", capsys.readouterr().err),
        "file": re.sub(STAMP, "<time>", file.read_text()) if file.exists() else None,
        "foreign_handler_kept": caplog.handler in logger.handlers,
    }


@pytest.mark.parametrize("env", [{}, BATCH_SCRIPT])
def test_a_lone_process_waits_for_no_one(env, cluster):
    calls, args = cluster(env), Namespace()
    ranks.init_distributed_mode(args)
    assert not (args.distributed or calls.mock_calls or ranks.is_dist_avail_and_initialized())
    assert (ranks.get_world_size(), ranks.get_rank(), ranks.is_main_process()) == (1, 0, True)


def test_srun_gives_the_size_the_gpu_and_the_meeting_point(cluster):
    step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_NODELIST": "n1", "SLURM_LOCALID": "2"}
    calls = cluster(BATCH_SCRIPT | step | {"SLURM_PROCID": "2"}, gpus=4)
    ranks.init_distributed_mode(Namespace(dist_url="env://", world_size=1))
    calls.set_device.assert_called_once_with(2)
    calls.join.assert_called_once_with(backend="nccl", init_method="env://", world_size=3, rank=2)
    assert os.environ["MASTER_ADDR"] == "127.0.0.1"
    assert os.environ["MASTER_PORT"].isdecimal()


def test_without_local_rank_the_rank_gives_the_gpu(cluster):
    calls = cluster({"RANK": "5", "WORLD_SIZE": "8"}, gpus=4)
    ranks.init_distributed_mode(Namespace())
    calls.set_device.assert_called_once_with(1)


def test_a_later_call_lets_a_silenced_rank_print_again(capsys):
    for is_master in (False, False, True):
        ranks.setup_for_distributed(is_master)
        print("plain", end=" ")
        print("forced", end=" ", force=True)
    assert capsys.readouterr().out == "forced forced plain forced "


@pytest.mark.parametrize(
    ("runid", "port"), [(None, "1235"), (0, "12350"), ("10", "12360"), (53185, "65535"), ("", "1235")]
)
def test_each_runid_has_a_valid_port(runid, port, cluster):
    cluster({})
    ranks.ddp_setup(0, 1, runid)
    assert os.environ["MASTER_PORT"] == port
    assert torch.backends.cudnn.benchmark


def test_each_name_has_a_port_of_its_own_that_is_the_same_in_any_process(cluster):
    cluster({})
    ports = []
    for name in ("exp", "my_best_run", "20260131", "-1", "\u00e9t\u00e9 2"):
        ranks.ddp_setup(0, 1, name)
        ports.append(int(os.environ["MASTER_PORT"]))
    assert len(set(ports)) == len(ports) and all(12350 <= port < 32768 for port in ports)
    assert ports[0] == 12350 + binascii.crc32(b"exp") % 20418  # Python's own hash differs between processes.


@pytest.mark.parametrize("arguments", [(0, 1, 53186), (0, 1, -1), (2, 2)])
def test_an_impossible_group_is_refused_before_joining(arguments, cluster):
    calls = cluster({})
    with pytest.raises(UsageError, match="from 0 to"):
        ranks.ddp_setup(*arguments)
    assert not calls.mock_calls


def test_asking_for_the_logger_again_appends_and_doubles_no_line(tmp_path, capsys, caplog):
    for filename, rank, text in [("a.log", -1, "één"), ("a.log", 0, "two"), (None, 0, "three"), ("a.log", 1, "four")]:
        get_logger(filename, rank).info(text)
    assert re.findall(r"INFO\] (.*)", (tmp_path / "a.log").read_text(encoding="utf-8")) == ["één", "two"]
    assert re.findall(r"INFO\] (.*)", capsys.readouterr().err) == ["één", "two", "three"]
    assert len(caplog.messages) == 4
