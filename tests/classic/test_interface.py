"""The names and signatures that scripts written for the original files rely on."""

import inspect
import subprocess
import sys

import pytest

from steadyloop import classic

SIGNATURES = {
    "SmoothedValue": "window_size=20, fmt=None",
    "MetricLogger": "delimiter='\\t'",
    "_load_checkpoint_for_ema": "model_ema, checkpoint",
    "setup_for_distributed": "is_master",
    **dict.fromkeys(["is_dist_avail_and_initialized", "get_world_size", "get_rank", "is_main_process"], ""),
    "save_on_master": "*args, **kwargs",
    "init_distributed_mode": "args",
    "cal_loss": "pred, gold, smoothing=True",
    "profile_model": "model, args",
    "WandbUrls": "url",
    "get_logger": "filename, local_rank",
    "ddp_setup": "rank, world_size, runid=None",
    "tocuda": "rank, data",
    "evaluate": "rank, model, loader",
    "DataIterator": "dataloader",
    "agg_dict": "outputs",
    "agg_logs": "outputs",
    "round_values": "d",
    "init_random_seed": "seed",
    "hparams_power": "hparams",
    "log_prob_sigma": "value, loc, log_scale",
    "kl_loss_var": "prior_mu, log_var_prior, post_mu, log_var_post",
    **dict.fromkeys(["red", "green", "blue", "cyan", "yellow", "magenta"], "content"),
    "get_time": "sec",
    "get_time_elapsed": "start",
    "save_checkpoint": "opt, model, keys, train_it",
    "restore_checkpoint": "opt, model, load_name, keys",
    "count_parameters": "model",
    "print_train_progress": "opt, trainer, train_it, loss",
    "print_eval_progress": "opt, trainer, train_it, loss_eval, accuracy=None",
    "OptimizerList": "optims",
    "MultiStepLRList": "scheds, allow_none=False",
    "ExponentialRunningAverageMeter": "momentum=0.99",
    "Collector": "fn",
    "make_seminorm": "state",
}


def test_the_exported_names_are_exactly_those_of_the_five_files():
    assert set(classic.__all__) == {*SIGNATURES, "Wandb", "ObjectDict"}


@pytest.mark.parametrize("name", SIGNATURES)
def test_parameter_names_order_and_defaults_are_the_originals(name):
    parameters = inspect.signature(getattr(classic, name)).parameters.values()
    assert ", ".join(str(each.replace(annotation=each.empty)) for each in parameters) == SIGNATURES[name]


def test_the_import_loads_no_extra_and_changes_no_global_state():
    code = """
import builtins, logging, os, random, sys, warnings, torch

def state():
    return (builtins.print, logging.root.handlers[:], logging.root.level, dict(os.environ), random.getstate(),
            torch.get_rng_state().tolist(), torch.backends.cudnn.benchmark)

before = state()
from steadyloop.classic import *
assert state() == before
assert not {"wandb", "lightning", "pytorch_lightning", "optuna", "torchdiffeq"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
