"""Every optimizer and scheduler of torch.optim continues from a checkpoint as if it had never stopped."""

import inspect

import pytest
import torch
from support.stored import assert_same, round_trip
from torch.optim import lr_scheduler, swa_utils


def subclasses(base, *modules):
    members = (item for module in modules for item in inspect.getmembers(module, inspect.isclass))
    return {name: cls for name, cls in members if issubclass(cls, base) and cls is not base and name[0] != "_"}


OPTIMIZERS = subclasses(torch.optim.Optimizer, torch.optim)
SCHEDULERS = subclasses(lr_scheduler.LRScheduler, lr_scheduler, swa_utils)


def two_schedules(opt):
    return [lr_scheduler.LinearLR(opt, total_iters=2), lr_scheduler.MultiStepLR(opt, [1, 4, 4])]


ARGUMENTS = {
    "ChainedScheduler": lambda opt: {"schedulers": two_schedules(opt)},
    "SequentialLR": lambda opt: {"schedulers": two_schedules(opt), "milestones": [2]},
    "CosineAnnealingLR": lambda _: {"T_max": 6},
    "CosineAnnealingWarmRestarts": lambda _: {"T_0": 2, "T_mult": 2},
    "CyclicLR": lambda _: {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 2, "mode": "triangular2"},
    "ExponentialLR": lambda _: {"gamma": 0.9},
    "LambdaLR": lambda _: {"lr_lambda": lambda step: 1 / (1 + step)},
    "MultiplicativeLR": lambda _: {"lr_lambda": lambda step: 0.9},
    "MultiStepLR": lambda _: {"milestones": [2, 5]},
    "OneCycleLR": lambda _: {"max_lr": 0.1, "total_steps": 10},
    "ReduceLROnPlateau": lambda _: {"patience": 1, "mode": "max"},
    "StepLR": lambda _: {"step_size": 2},
    "SWALR": lambda _: {"swa_lr": 0.01, "anneal_epochs": 5},
}


def assert_continues(build, tmp_path):
    """`build` returns a weight, the objects with state, and a function that takes one step."""
    weight, objects, step = build()
    for _ in range(3):
        step()
    state = [weight.detach(), [item.state_dict() for item in objects]]
    loaded = round_trip(state, tmp_path / "c")
    assert_same(loaded, state)
    new_weight, new_objects, new_step = build()
    new_weight.detach().copy_(loaded[0])
    for item, saved in zip(new_objects, loaded[1], strict=True):
        item.load_state_dict(saved)
    for _ in range(4):
        step()
        new_step()
    assert not torch.equal(weight, loaded[0])
    assert_same(new_weight, weight)
    assert_same([item.state_dict() for item in new_objects], [item.state_dict() for item in objects])


def new_weight(*shape):
    return torch.nn.Parameter(torch.randn(shape, generator=torch.Generator().manual_seed(0)))


def backward(weight, sparse=False):
    loss = (weight - 1).pow(4).mean()
    (gradient,) = torch.autograd.grad(loss, weight)
    weight.grad = gradient.to_sparse() if sparse else torch.empty_like(weight).copy_(gradient)
    return loss.detach()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_continues_exactly(name, tmp_path):
    def build():
        weight = new_weight(4, 3)
        opt = OPTIMIZERS[name]([weight], lr=0.02)
        return weight, [opt], lambda: opt.step(lambda: backward(weight, sparse=name == "SparseAdam"))

    assert_continues(build, tmp_path)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_continues_exactly(name, tmp_path):
    def build():
        weight = new_weight(4, 3)
        opt = torch.optim.SGD([weight], lr=0.1, momentum=0.9)
        scheduler = SCHEDULERS[name](optimizer=opt, **ARGUMENTS.get(name, lambda _: {})(opt))

        def step():
            loss = opt.step(lambda: backward(weight))
            scheduler.step(*([loss] if name == "ReduceLROnPlateau" else []))

        return weight, [opt, scheduler], step

    assert_continues(build, tmp_path)


def test_a_scaled_fused_optimizer_on_channels_last_weights_continues_exactly(tmp_path):
    def build():
        weight = torch.nn.Parameter(new_weight(4, 3, 2, 2).detach().to(memory_format=torch.channels_last))
        opt, scaler = torch.optim.AdamW([weight], fused=True), torch.amp.GradScaler("cpu", growth_interval=2)

        def step():
            opt.zero_grad()
            scaler.scale(weight.pow(4).mean()).backward()
            scaler.step(opt)
            scaler.update()

        return weight, [opt, scaler], step

    assert_continues(build, tmp_path)
