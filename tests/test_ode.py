import math
import sys

import pytest
import torch
import torchdiffeq
from torch import nn

from steadyloop import ode
from steadyloop.errors import MissingExtraError, NonFiniteError, UsageError

RK4 = {"method": "rk4", "options": {"step_size": 0.25}}


class Dynamics(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))

    def forward(self, t, y):
        return (self.net(y[0]), y[0].square().mean(1)) if isinstance(y, tuple) else self.net(y)


class Growth(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(torch.tensor(-0.5, dtype=torch.float64))

    def forward(self, t, y):
        return tuple(self.rate * part for part in y) if isinstance(y, tuple) else self.rate * y


@pytest.mark.parametrize("as_tuple", [False, True])
def test_the_seminorm_saves_backward_evaluations_and_keeps_the_solution_and_gradients(as_tuple):
    def solve(seed, seminorm):
        func, y0 = Dynamics(seed), torch.randn(32, 8)
        with ode.count_evaluations(func) as nfe:
            state = (y0, torch.zeros(32)) if as_tuple else y0
            path = ode.odeint(func, state, [0, 5], rtol=1e-4, atol=1e-7, seminorm=seminorm)
            end = (path[0] if as_tuple else path)[-1]
            end.square().mean().backward()
        return nfe, end, torch.cat([p.grad.flatten() for p in func.parameters()])

    saved = total = 0
    for seed in range(10):  # One solve takes so few steps that a single rejected one can decide it.
        (default, default_end, default_grad), (semi, semi_end, semi_grad) = solve(seed, False), solve(seed, True)
        assert semi.forward == default.forward and torch.equal(semi_end, default_end)
        # The tolerance bounds one step's error; the steps' errors add up.
        assert (semi_grad - default_grad).norm() < 10 * 1e-4 * default_grad.norm()
        saved, total = saved + default.backward - semi.backward, total + default.backward
    assert saved >= 0.1 * total


@pytest.mark.parametrize("as_tuple", [False, True])
@pytest.mark.parametrize("how", ["adjoint", "direct", "own call"])
def test_gradients_match_the_closed_form(how, as_tuple):
    func, y0, t = Growth(), torch.tensor([1.0, 2.0, 3.0]).double(), torch.tensor([0.0, 1.0]).double()
    state = y0.split([1, 2]) if as_tuple else y0
    if how == "own call":
        path = torchdiffeq.odeint_adjoint(func, state, t, adjoint_options={"norm": ode.make_seminorm(state)})
    else:
        path = ode.odeint(func, state, t, adjoint=how == "adjoint")
    (torch.cat(path, 1) if as_tuple else path)[-1].sum().backward()
    assert func.rate.grad.item() == pytest.approx(6 * math.exp(-0.5), rel=1e-6)


@pytest.mark.parametrize(("adjoint", "backward"), [(False, 0), (True, 16)])
def test_each_step_counts_its_own_forward_and_backward_evaluations(adjoint, backward):
    func, steps = Dynamics(), []
    for _ in range(2):
        with ode.count_evaluations(func) as nfe:
            ode.odeint(func, torch.ones(8), [0, 1], adjoint=adjoint, **RK4).sum().backward()
        steps.append(nfe)
    assert steps == [ode.Evaluations(16, backward)] * 2


def test_counts_add_up_over_micro_batches_and_modules_with_plain_torchdiffeq():
    first, second, t = Dynamics(), Dynamics(), torch.tensor([0.0, 1.0])
    with ode.count_evaluations(first, second, first) as nfe:
        for func in (first, second, first):
            torchdiffeq.odeint_adjoint(func, torch.ones(8), t, **RK4).sum().backward()
    assert nfe == ode.Evaluations(48, 48)


def test_counting_ends_with_the_block_even_after_an_error():
    func = Dynamics()
    with pytest.raises(KeyError), ode.count_evaluations(func) as nfe:
        raise KeyError
    func(0, torch.ones(8))
    assert nfe == ode.Evaluations(0, 0)


def test_the_backward_solve_can_have_its_own_options():
    func = Dynamics()
    with ode.count_evaluations(func) as nfe:
        ode.odeint(func, torch.ones(8), [0, 1], **RK4, adjoint_options={"step_size": 0.5}).sum().backward()
    assert nfe == ode.Evaluations(16, 8)


def test_the_seminorm_ignores_time_and_parameters_in_a_tuple_and_in_a_flat_tensor():
    flat = torch.tensor([50.0, 1, 1, 5, 0, 2, 2, 70, 80])
    norm = ode.make_seminorm((torch.zeros(2), torch.zeros(1)))
    assert norm(flat) == norm(flat.split([1, 2, 1, 2, 1, 2])) == 3


@pytest.mark.parametrize("state", [torch.ones(8), (torch.ones(4, 8), torch.ones(4))])
def test_a_seminorm_among_the_forward_options_is_explained(state):
    norm = ode.make_seminorm(state)
    for options in ({"norm": "seminorm"}, {"norm": norm}, {"seminorm": True}):
        with pytest.raises(UsageError, match="forward solve, which has no seminorm"):
            ode.odeint(Dynamics(), state, [0, 1], options=options)
    with pytest.raises(UsageError, match="belongs in adjoint_options"):
        torchdiffeq.odeint_adjoint(Dynamics(), state, torch.tensor([0.0, 1.0]), options={"norm": norm})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"func": lambda t, y: y}, "adjoint_params="),
        ({"y0": [torch.ones(8)]}, "tuple of them"),
        ({"y0": torch.ones(8).long()}, "int64"),
        ({"t": 1.0}, "a start and"),
        ({"step_size": 0.1}, "go in options="),
        ({**RK4, "adjoint_method": "dopri5"}, "adjoint_options= too"),
    ],
)
def test_a_solve_that_cannot_work_says_what_to_change(change, message):
    with pytest.raises(UsageError, match=message):
        ode.odeint(**{"func": Dynamics(), "y0": torch.ones(8), "t": [0, 1], **change})


def test_a_function_that_cannot_be_counted_is_refused():
    with pytest.raises(UsageError, match="module's forward"), ode.count_evaluations(lambda t, y: y):
        pass


def test_a_missing_solver_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchdiffeq", None)
    with pytest.raises(MissingExtraError, match="'ode' extra"):
        ode.odeint(Dynamics(), torch.ones(8), [0, 1])


@pytest.mark.parametrize("adjoint", [True, False])
def test_a_solve_that_blows_up_names_the_remedy(adjoint):
    with pytest.raises(NonFiniteError, match="Lower the learning rate") as caught:
        ode.odeint(Growth(), torch.tensor([math.inf]), [0, 1], adjoint=adjoint)
    assert isinstance(caught.value, AssertionError)


def test_a_counted_backward_solve_that_blows_up_names_the_remedy():
    func = Growth()
    end = ode.odeint(func, torch.ones(1, dtype=torch.float64), [0, 1])[-1]
    with pytest.raises(NonFiniteError, match="Lower the learning rate"), ode.count_evaluations(func):
        (math.inf * end).sum().backward()
