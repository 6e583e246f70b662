"""Runs a script, and kills it after some optimizer steps. Usage: killed_after.py STEPS SCRIPT ARGUMENTS..."""

import itertools
import os
import runpy
import signal
import sys

from torch.optim.optimizer import register_optimizer_step_post_hook

import steadyloop as sl

steps, count, sys.argv = int(sys.argv[1]), itertools.count(1), sys.argv[2:]


def after_step(*_):
    if next(count) == steps:
        sl.read_run(sys.argv[1])  # waits for a checkpoint that is being written
        os.kill(os.getpid(), signal.SIGKILL)


register_optimizer_step_post_hook(after_step)
runpy.run_path(sys.argv[0], run_name="__main__")
