"""Join a process group and ask about it, as DeiT and meta label correction do."""

from __future__ import annotations

import builtins
import functools
import numbers
import os
import zlib
from typing import Any

import torch
import torch.distributed as dist

from steadyloop.distributed import launch, ranks
from steadyloop.errors import UsageError, whole_number

_DEFAULT_PORT = 1235
_FIRST_RUN_PORT = 12350
_LAST_RUNID = 65535 - _FIRST_RUN_PORT
_NAMED_PORTS = 32768 - _FIRST_RUN_PORT  # Linux hands out the higher ones by itself.


def is_dist_avail_and_initialized() -> bool:
    """Whether there is a process group. A `Run` joins one by itself, so its scripts need not ask."""
    return ranks.is_initialized()


def get_world_size() -> int:
    """The number of processes, or 1. The modern equivalent is `run.world_size`."""
    return ranks.world_size()


def get_rank() -> int:
    """This process's rank, or 0. The modern equivalent is `run.rank`."""
    return ranks.rank()


def is_main_process() -> bool:
    """Whether this is rank 0, or the only process. The modern equivalent is `run.is_main`."""
    return ranks.is_main()


def setup_for_distributed(is_master: bool) -> None:
    """Silence the built-in `print` unless `is_master`, or the call passes `force=True`.

    A later call replaces this one. The modern equivalent is `run.print`, which leaves the built-in alone.
    """
    plain = getattr(builtins.print, "_unsilenced", builtins.print)

    @functools.wraps(plain)
    def gated(*args: Any, force: bool = False, **kwargs: Any) -> None:
        if is_master or force:
            plain(*args, **kwargs)

    vars(gated)["_unsilenced"] = plain
    builtins.print = gated


def init_distributed_mode(args: Any) -> None:
    """Join the job that torchrun or srun started at `args.dist_url`, and silence `print` on all ranks but 0.

    Sets `args.distributed`, and in a job also `rank`, `world_size`, `gpu` and `dist_backend`. A SLURM batch script
    that runs Python without srun is no such job. The modern equivalent is `with Run(...)`.
    """
    env = os.environ
    url = getattr(args, "dist_url", "env://")
    if env.get("RANK") and env.get("WORLD_SIZE"):
        args.world_size = launch.read_number(env, "WORLD_SIZE", 1)
        args.rank = launch.read_number(env, "RANK", 0, args.world_size - 1)
        gpus = max(torch.cuda.device_count(), 1)
        args.gpu = launch.read_number(env, "LOCAL_RANK", 0) if env.get("LOCAL_RANK") else args.rank % gpus
    elif env.get("SLURM_PROCID") and (launch.in_srun_step(env) or not env.get("SLURM_JOB_ID")):
        _read_slurm(args, url)
    else:
        print("Not using distributed mode")
        args.distributed = False
        return
    args.distributed = True
    args.dist_backend = _claim_device(args.gpu)
    print(f"| distributed init (rank {args.rank}): {url}", flush=True)
    dist.init_process_group(backend=args.dist_backend, init_method=url, world_size=args.world_size, rank=args.rank)
    dist.barrier()
    setup_for_distributed(args.rank == 0)


def _read_slurm(args: Any, url: str) -> None:
    env = os.environ
    sizes = [name for name in ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") if env.get(name)]
    args.world_size = launch.read_number(env, sizes[0], 1) if sizes else getattr(args, "world_size", 1)
    args.rank = launch.read_number(env, "SLURM_PROCID", 0, args.world_size - 1)
    gpus = torch.cuda.device_count()
    args.gpu = args.rank % gpus if gpus else launch.read_count(env, "SLURM_LOCALID")
    # srun sets no rendezvous address, and env:// needs one.
    if url == "env://" and env.get("SLURM_STEP_NODELIST") and (job := launch.detect()):
        env.setdefault("MASTER_ADDR", job.address)
        env.setdefault("MASTER_PORT", str(job.port))


def ddp_setup(rank: int, world_size: int, runid: int | str | None = None) -> None:
    """Join a process group of `world_size` on this machine as `rank`, at port 1235 or 12350 + `runid`.

    A `runid` that is a name gives a port that follows from it. It turns on `cudnn.benchmark`. Every rank must call
    this. The modern equivalent is `with Run(...)` under torchrun.
    """
    if whole_number("rank", rank, 0) >= whole_number("world_size", world_size, 1):
        raise UsageError(f"rank={rank} is not in a group of {world_size}. Pass one from 0 to {world_size - 1}.")
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(_port_of(runid)))
    torch.backends.cudnn.benchmark = True
    # Scripts that skip the first GPUs go on to choose their own, which replaces this choice.
    backend = _claim_device(rank % max(torch.cuda.device_count(), 1))
    dist.init_process_group(backend=backend, rank=rank, world_size=world_size)


def _port_of(runid: object) -> int:
    text = "" if runid is None else str(runid)
    if text.isdecimal() and int(text) <= _LAST_RUNID:
        return _FIRST_RUN_PORT + int(text)
    if isinstance(runid, numbers.Number):
        raise UsageError(
            f"runid={runid!r} gives no port when added to {_FIRST_RUN_PORT}. Pass an integer from 0 to {_LAST_RUNID}, "
            "or a name."
        )
    return _FIRST_RUN_PORT + zlib.crc32(os.fsencode(text)) % _NAMED_PORTS if text else _DEFAULT_PORT


def _claim_device(gpu: int) -> str:
    """Make that GPU the current one, where NCCL stages the objects that it sends. Returns the backend."""
    if not torch.cuda.is_available():
        return "gloo"
    torch.cuda.set_device(gpu)
    return "gloo" if os.name == "nt" else "nccl"
