import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from support.classic_cases import assert_matches, cases
from support.runs import assert_identical, assert_same_run, die_at, killed, points, quiet_run, small_model
from torch import nn
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import MultiStepLR, StepLR
from torchdiffeq import odeint_adjoint

import steadyloop as sl
from steadyloop.classic.optimizers import MultiStepLRList, OptimizerList, count_parameters, make_seminorm


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


def sgd(lr=0.1):
    return SGD([torch.zeros(1, requires_grad=True)], lr=lr)


def rate_gradient(k, state, t):
    """The derivative in k of the sum of the last state, for dy/dt = k * y."""
    k, several = doubles(k).requires_grad_(), isinstance(state, tuple)
    path = odeint_adjoint(
        lambda t, y: tuple(k * part for part in y) if several else k * y,
        state,
        doubles(t),
        adjoint_params=[k],
        adjoint_options={"norm": make_seminorm(state)},
    )
    sum(part[-1].sum() for part in (path if several else [path])).backward()
    return k.grad.item()


@cases("OptimizerList")
def test_optimizer_lists_match_the_contract(case):
    given = case["inputs"]
    if given["do"] == "load_state_dict({})":
        assert case["expected"] == {"raises": "AssertionError"}
        with pytest.raises(AssertionError):
            OptimizerList([sgd(lr) for lr in given["sgd_lrs"]]).load_state_dict({})
        return
    weights = [doubles(value).requires_grad_() for value in given["params"]]
    both = OptimizerList([SGD([weight], lr=lr) for weight, lr in zip(weights, given["sgd_lrs"], strict=True)])
    for weight, gradient in zip(weights, given["grads"], strict=True):
        weight.grad = doubles(gradient)
    both.step()
    both.zero_grad()
    found = {"params": weights, "grads": [weight.grad for weight in weights], "state_keys": list(both.state_dict())}
    assert_matches(found, case["expected"])


@cases("MultiStepLRList")
def test_scheduler_lists_match_the_contract(case):
    given = case["inputs"]
    members = [x and MultiStepLR(sgd(x["lr"]), x["milestones"], x["gamma"]) for x in given["scheds"]]
    if case["expected"] == {"raises": "AssertionError"}:
        with pytest.raises(AssertionError):
            MultiStepLRList(members, given["allow_none"])
        return
    schedulers, rates = MultiStepLRList(members, given["allow_none"]), []
    for _ in range(given["steps"]):
        members[-1].optimizer.step()
        schedulers.step()
        rates.append(schedulers.get_last_lr())
    assert_matches(rates, case["expected"])


@cases("count_parameters")
def test_the_count_matches_the_contract(case):
    model = nn.Sequential(*(getattr(nn, name)(*sizes) for name, *sizes in case["inputs"]["sequential"]))
    for name in case["inputs"]["frozen"]:
        model.get_parameter(name).requires_grad = False
    assert count_parameters(model) == case["expected"]


@cases("make_seminorm")
def test_the_seminorm_matches_the_contract(case):
    given = case["inputs"]
    if "ode" in given:
        found = rate_gradient(given["k"], doubles(given["y0"]), given["t"])
    else:
        parts = tuple(map(torch.zeros, given["state_shapes"]))
        norm = make_seminorm(parts if given["state_is_tuple"] else parts[0])
        flat = "aug_state" in given
        found = norm(doubles(given["aug_state"]) if flat else tuple(map(doubles, given["aug_state_tuple"])))
    assert_matches(found, case["expected"])


@pytest.mark.parametrize("state", [doubles([1, 2, 3]), (doubles([1]), doubles([[2, 3]]))])
def test_torchdiffeq_gives_the_exact_gradient_under_the_seminorm(state):
    assert rate_gradient(-0.3, state, [0, 2]) == pytest.approx(6 * 2 * math.exp(-0.6), rel=1e-5)


def test_frozen_parameters_are_not_counted():
    model = small_model()
    model[0].requires_grad_(False)
    assert count_parameters(model) == 8 * 3 + 3


def parts():
    model = small_model()
    optimizers = [SGD(model[0].parameters(), lr=0.1, momentum=0.9), Adam(model[3].parameters(), lr=0.01)]
    return model, optimizers, [MultiStepLR(optimizers[0], [2, 7]), MultiStepLR(optimizers[1], [6])]


def train(folder, die=None):
    with quiet_run(folder, save_every=2) as run:
        model, optimizers, schedulers = parts()
        optimizer, scheduler = OptimizerList(optimizers), MultiStepLRList([None, *schedulers], allow_none=True)
        stepper = sl.Stepper(model, optimizer, scheduler=scheduler, clip=0.5)
        run.track(model=model, opt=optimizer, scheduler=scheduler, stepper=stepper)
        for _ in run.epochs(2):
            for batch in run.batches(sl.Loader(points(), batch_size=4, shuffle=True)):
                die_at(run, die)
                loss = stepper(lambda piece: nn.functional.cross_entropy(model(piece[0]), piece[1]), batch)
                run.log(loss=loss, lr=scheduler.get_last_lr()[0])


def test_a_run_resumes_the_lists_exactly(folder, reference):
    train(reference)
    killed(train, folder, 3)
    killed(train, folder, 7)
    train(folder)
    assert_same_run(folder, reference)


def test_a_stepper_updates_as_a_loop_over_the_members_does():
    x, y = points().tensors
    torch.manual_seed(0)
    expected, optimizers, schedulers = parts()
    for _ in range(4):
        expected.zero_grad()
        nn.functional.cross_entropy(expected(x), y).backward()
        nn.utils.clip_grad_norm_(expected.parameters(), 0.1)
        for member in optimizers + schedulers:
            member.step()
    torch.manual_seed(0)
    model, optimizers, schedulers = parts()
    stepper = sl.Stepper(model, OptimizerList(optimizers), scheduler=MultiStepLRList(schedulers), clip=0.1)
    for _ in range(4):
        stepper(lambda batch: nn.functional.cross_entropy(model(batch[0]), batch[1]), (x, y))
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_the_attributes_are_the_lists_that_step():
    optimizer, scheduler = OptimizerList([sgd()]), MultiStepLRList([None], allow_none=True)
    assert scheduler.get_last_lr() is None
    optimizer.optims.append(sgd(0.5))
    scheduler.scheds += [MultiStepLR(optimizer.optims[1], [1]), MultiStepLR(optimizer.optims[0], [1])]
    assert (list(optimizer.state_dict()), scheduler.get_last_lr()) == (["0", "1"], [0.5])


def test_a_parameter_in_two_optimizers_still_steps_twice_but_warns():
    weight = torch.zeros(1, requires_grad=True)
    with pytest.warns(UserWarning, match="more than one"):
        both = OptimizerList([SGD([weight], lr=1), SGD([weight], lr=2)])
    weight.sum().backward()
    both.step()
    assert weight.item() == -3


def test_what_the_original_asserted_is_also_the_natural_error():
    for call, kind, match in [
        (lambda: OptimizerList([sgd(), None]), TypeError, "entry 1 is a NoneType"),
        (lambda: OptimizerList(sgd()), TypeError, "Put it in a list"),
        (lambda: MultiStepLRList([None]), TypeError, "allow_none=True"),
        (lambda: MultiStepLRList([StepLR(sgd(), 1)]), TypeError, "entry 0 is a StepLR"),
        (lambda: OptimizerList([sgd()]).load_state_dict(state_dict={}), ValueError, r"holds \[\].*has \['0'\]"),
    ]:
        with pytest.raises(AssertionError, match=match) as caught:
            call()
        assert isinstance(caught.value, kind)


def test_a_script_in_the_manner_of_snopt_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    script = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "classic_snopt.py"))
    losses = np.load("loss.npy")
    assert len(losses) == capsys.readouterr().out.count("[TRAIN]") == 32
    assert losses[-4:].mean() < losses[0] / 2
    assert script["accuracy"] > 0.9
    assert script["trainer"].b_nfe_meter.avg > 0
    for key in script["keys"]:
        assert_identical(*(getattr(script[name], key).state_dict() for name in ("restored", "trainer")))
