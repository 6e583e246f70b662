import dataclasses
import statistics

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.runs import logged

import steadyloop as sl
from steadyloop.recipes import neural_ode
from steadyloop.recipes.neural_ode import Classifier, Config


def gradients(model, logits, labels):
    return torch.autograd.grad(F.cross_entropy(logits, labels), list(model.parameters()))


def test_the_adjoint_gradients_are_those_of_backpropagation_through_small_fixed_steps():
    torch.manual_seed(0)
    images, labels = torch.rand(4, 1, 4, 4), torch.arange(4)
    model = Classifier(Config(width=4, rtol=1e-6, atol=1e-8), images.shape[1:], 4)
    torch.nn.init.normal_(model.dynamics.time)

    state, step = model.stem(2 * images - 1), 1 / 200
    for t in torch.arange(200) * step:
        state = state + step * model.dynamics(t + step / 2, state + step / 2 * model.dynamics(t, state))
    expected, logits = model.head(state), model(images)

    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
    for ours, reference in zip(gradients(model, logits, labels), gradients(model, expected, labels), strict=True):
        assert (ours - reference).norm() < 0.02 * reference.norm()


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 20), (2, 1, 1)])
def test_the_classifier_takes_any_channels_and_size(shape):
    model = Classifier(Config(width=2), torch.Size(shape), 3)
    assert model(torch.rand(2, *shape)).shape == (2, 3)


def test_a_short_run_learns_and_gives_the_dynamics_their_own_optimizer_and_schedule(tmp_path):
    cfg = Config(epochs=2, epoch_steps=12, batch_size=32, width=8)
    neural_ode.train(cfg, tmp_path)
    assert logged(tmp_path, "test/acc")[0] > 0.6

    saved = sl.read_run(tmp_path).load()
    of_dynamics = [value.shape for name, value in saved["model"].items() if name.startswith("dynamics.")]
    sgd, adam = saved["opt"]["0"]["state"], saved["opt"]["1"]["state"]
    assert [state["momentum_buffer"].shape for state in sgd.values()] == of_dynamics
    assert sum("exp_avg" in state for state in adam.values()) == len(saved["model"]) - len(of_dynamics)
    ode, rest = logged(tmp_path, "lr/ode"), logged(tmp_path, "lr/rest")
    assert (ode[12], rest[3]) == pytest.approx((cfg.ode_lr, cfg.lr)) == (max(ode), max(rest))


def test_the_logged_counts_are_the_calls_of_the_dynamics_and_the_seminorm_lowers_them(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "colour.npz", images=rng.random((30, 6, 8, 3)), labels=np.arange(30) % 3)
    calls, forward = [], neural_ode.Dynamics.forward

    def spy(self, t, state):
        if self.training:
            calls.append(torch.is_grad_enabled())  # The adjoint method records nothing in its forward solve.
        return forward(self, t, state)

    monkeypatch.setattr(neural_ode.Dynamics, "forward", spy)
    counts = {}
    for seminorm in (True, False):
        folder = tmp_path / str(seminorm)
        calls.clear()
        neural_ode.train(Config(data=tmp_path / "colour.npz", epochs=1, width=4, seminorm=seminorm), folder)
        counts[seminorm] = logged(folder, "nfe/forward") + logged(folder, "nfe/backward")
        assert counts[seminorm] == [calls.count(False), calls.count(True)]
    assert counts[True][0] == counts[False][0]
    assert 0 < counts[True][1] < counts[False][1]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_defaults_reach_95_percent_with_fewer_backward_evaluations_than_the_default_norm(tmp_path, seed):
    cfg = Config(seed=seed)
    neural_ode.train(cfg, tmp_path / "seminorm")
    neural_ode.train(dataclasses.replace(cfg, seminorm=False), tmp_path / "default")
    assert logged(tmp_path / "seminorm", "test/acc")[0] >= 0.95
    ours, default = (statistics.mean(logged(tmp_path / name, "nfe/backward")) for name in ("seminorm", "default"))
    assert ours < default
