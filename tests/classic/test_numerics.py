import copy
import random

import numpy as np
import pytest
import torch
from support.classic_cases import assert_matches, cases
from torch import nn
from torch.distributions import Normal, kl_divergence

from steadyloop.classic import numerics
from steadyloop.errors import UsageError


@pytest.fixture(autouse=True)
def _cudnn_flags(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.manual_seed(0)


@cases("cal_loss")
def test_the_loss_follows_the_contract(case):
    given = case["inputs"]
    pred = torch.tensor(given["pred"], dtype=torch.float64)
    assert_matches(numerics.cal_loss(pred, torch.tensor(given["gold"]), given["smoothing"]), case["expected"])


@cases("log_prob_sigma", "kl_loss_var")
def test_gaussian_terms_follow_the_contract(case):
    dtype = getattr(torch, case["inputs"].get("dtype", "float64"))
    given = {name: torch.tensor(value, dtype=dtype) for name, value in case["inputs"].items() if name != "dtype"}
    assert_matches(getattr(numerics, case["name"])(**given), case["expected"])


@cases("profile_model")
def test_counts_follow_the_contract(case):
    model = nn.Sequential(*(getattr(nn, kind)(*sizes) for kind, *sizes in case["inputs"]["sequential"]))
    assert_matches(numerics.profile_model(model, [torch.ones(case["inputs"]["input_shape"])]), case["expected"])


def first_draws():
    flags = {"deterministic": torch.backends.cudnn.deterministic, "benchmark": torch.backends.cudnn.benchmark}
    return {"python": random.random(), "numpy": np.random.rand(), "torch": torch.rand(()).item(), **flags}


@cases("init_random_seed")
def test_seeding_follows_the_contract(case):
    random.seed(99)
    numerics.init_random_seed(**case["inputs"])
    assert_matches(first_draws(), case["expected"])


def test_a_seed_gives_each_library_its_usual_numbers():
    numerics.init_random_seed(np.int64(7))
    assert first_draws() == {
        "python": random.Random(7).random(),
        "numpy": np.random.RandomState(7).rand(),
        "torch": torch.rand((), generator=torch.Generator().manual_seed(7)).item(),
        "deterministic": True,
        "benchmark": False,
    }


@pytest.mark.parametrize("seed", [-1, 2**32, 0.5])
def test_an_impossible_seed_is_refused_before_anything_is_seeded(seed):
    before = random.getstate()
    with pytest.raises(UsageError, match="seed"):
        numerics.init_random_seed(seed)
    assert random.getstate() == before


@pytest.mark.parametrize("classes", [2, 7])
@pytest.mark.parametrize(("smoothing", "true_share"), [(True, 0.8), (False, 1.0)])
def test_the_true_class_gets_its_share_and_padding_none(classes, smoothing, true_share):
    pred, gold = torch.randn(4, classes, requires_grad=True), torch.tensor([[0], [1], [1], [-100]])
    weights = torch.full((3, classes), (1 - true_share) / (classes - 1)).scatter(1, gold[:3], true_share)
    expected, found = -(weights * pred[:3].log_softmax(1)).sum() / 3, numerics.cal_loss(pred, gold, smoothing)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, pred), torch.autograd.grad(expected, pred))


def test_one_class_has_no_loss_and_other_shapes_are_explained():
    assert numerics.cal_loss(torch.ones(2, 1), torch.tensor([0, 0])) == 0
    with pytest.raises(UsageError, match=r"\(2, 3, 4\)"):
        numerics.cal_loss(torch.ones(2, 3, 4), torch.zeros(2, 4).long())


def test_a_batch_of_one_is_profiled_and_the_model_left_as_found():
    model = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Dropout().eval())
    before = copy.deepcopy(model.state_dict())
    assert numerics.profile_model(model, (torch.ones(1, 5),)) == (60, 30, 48)
    with pytest.raises(RuntimeError):
        numerics.profile_model(model, (torch.ones(1, 4),))
    assert [module.training for module in model.modules()] == [True, True, True, False]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_gaussian_terms_equal_those_of_torch_distributions():
    value, mu, log_var, prior_mu, prior_log_var = torch.randn(5, 20, dtype=torch.float64)
    post, prior = Normal(mu, (log_var / 2).exp()), Normal(prior_mu, (prior_log_var / 2).exp())
    torch.testing.assert_close(numerics.log_prob_sigma(value, mu, log_var / 2), post.log_prob(value))
    torch.testing.assert_close(numerics.kl_loss_var(prior_mu, prior_log_var, mu, log_var), kl_divergence(post, prior))


def test_the_density_is_finite_at_a_tiny_scale():
    found = numerics.log_prob_sigma(torch.ones(1), torch.ones(1), torch.tensor([-80.0]))
    assert found.item() == pytest.approx(80 - np.log(2 * np.pi) / 2)
