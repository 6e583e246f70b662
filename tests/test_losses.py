import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.distributions import Categorical, Normal, kl_divergence
from torch.testing import assert_close

import steadyloop as sl
from steadyloop.errors import UsageError
from steadyloop.losses import cross_entropy, cutmix, gaussian_kl, gaussian_log_prob, mixup

LABELS = torch.tensor([0, 2, 1, 3])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def doubles(count, *shape):
    return [torch.randn(*shape, dtype=torch.float64, requires_grad=True) for _ in range(count)]


def kl(loc, log_scale, prior_loc, prior_log_scale):
    return gaussian_kl(loc, log_scale=log_scale, prior_loc=prior_loc, prior_log_scale=prior_log_scale)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("soft", [False, True])
def test_cross_entropy_agrees_with_torch_wherever_the_classes_lie(reduction, smoothing, soft):
    logits = torch.randn(2, 5, 3)
    target = torch.randn(2, 5, 3).softmax(1) if soft else torch.tensor([[0, 4, -100], [1, 2, 3]])
    expected = F.cross_entropy(logits, target, reduction=reduction, label_smoothing=smoothing)
    assert_close(cross_entropy(logits, target, smoothing=smoothing, reduction=reduction, dim=1), expected)
    assert_close(
        cross_entropy(logits.mT, target.mT if soft else target, smoothing=smoothing, reduction=reduction), expected
    )


def test_cross_entropy_is_the_categorical_log_likelihood_and_entropy():
    model = Categorical(logits=torch.randn(4, 5))
    assert_close(cross_entropy(model.logits, LABELS[:, None].int(), reduction="none"), -model.log_prob(LABELS))
    assert_close(cross_entropy(model.logits, model.probs, reduction="none"), model.entropy())


def test_first_and_second_derivatives_match_finite_differences():
    for function, count in [
        (lambda x: cross_entropy(x, torch.tensor([0, -100]), smoothing=0.1), 1),
        (lambda x, p: cross_entropy(x, p, smoothing=0.1), 2),
        (lambda x, loc, width: gaussian_log_prob(x, loc, log_var=width), 3),
        (kl, 4),
    ]:
        assert gradcheck(function, doubles(count, 2, 3)) and gradgradcheck(function, doubles(count, 2, 3))


def test_masked_classes_padding_and_a_single_class_give_no_nan():
    logits = torch.tensor([[0.0, 0.0, -math.inf]], requires_grad=True)
    loss = cross_entropy(logits, torch.tensor([[0.5, 0.5, 0.0]]))
    loss.backward()
    assert loss.item() == pytest.approx(math.log(2)) and logits.grad.isfinite().all()
    assert cross_entropy(torch.randn(2, 3), torch.tensor([-100, -100])) == 0
    assert cross_entropy(torch.randn(2, 1), torch.tensor([0, 0]), smoothing=0.2) == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_loses_nothing_beyond_the_rounding_of_its_inputs(dtype):
    logits, labels = (torch.randn(200, 7) * 5000).to(dtype), torch.randint(7, (200,))
    expected = F.cross_entropy(logits.double(), labels, label_smoothing=0.1, reduction="sum")
    assert_close(cross_entropy(logits, labels, smoothing=0.1, reduction="sum"), expected.float())
    x, width = torch.randn(50).to(dtype), torch.linspace(-20, 20, 50).to(dtype)
    assert_close(gaussian_log_prob(x, 0, log_scale=width), Normal(0, width.double().exp()).log_prob(x.double()).float())
    expected = kl_divergence(Normal(x.double(), width.double().exp()), Normal(0, 1))
    assert_close(gaussian_kl(x, log_scale=width), expected.float())


@pytest.mark.parametrize("label", [3, -1, 1000])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_label_out_of_range_is_named(label, smoothing):
    labels, message = torch.tensor([0, label]), rf"0\.\.2, but they include {label}\. Number the classes from 0"
    with pytest.raises(UsageError, match=message):
        cross_entropy(torch.zeros(2, 3), labels, smoothing=smoothing)
    for mix in (mixup, cutmix):
        with pytest.raises(UsageError, match=message):
            mix(torch.zeros(2, 1, 4), labels, 3)


def every_loss(device):
    images, labels = torch.ones(4, 1, 2, 2, device=device), torch.zeros(4, dtype=torch.long, device=device)
    mixed, soft = cutmix(*mixup(images, labels, 4), 4)
    x = mixed.flatten(1)
    gaussian = gaussian_kl(x, log_var=x) - gaussian_log_prob(x, 0, log_scale=0)
    return cross_entropy(x, labels, smoothing=0.1) + cross_entropy(x, soft) + gaussian.sum()


def test_no_value_is_read_from_the_device():
    assert every_loss("meta").is_meta  # Reading a meta tensor raises.


@pytest.mark.cuda
def test_nothing_waits_for_the_gpu():
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = every_loss("cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(loss.cpu(), every_loss("cpu"))


def test_losses_compile_into_one_graph_that_still_checks_labels():
    def loss(x, labels):
        return cross_entropy(x, labels, smoothing=0.1) + gaussian_kl(x, log_var=x, reduction="mean")

    compiled, x = torch.compile(loss, fullgraph=True, backend="eager"), torch.randn(4, 4)
    assert_close(compiled(x, LABELS), loss(x, LABELS))
    with pytest.raises(RuntimeError, match="Number the classes from 0"):
        compiled(x, LABELS + 1)


def test_gaussian_terms_agree_with_torch_distributions_from_scale_and_variance():
    a, b, c, d = doubles(4, 50)
    posterior, prior = Normal(a, b.exp()), Normal(c, d.exp())
    assert_close(gaussian_log_prob(c, a, log_scale=b), posterior.log_prob(c))
    assert_close(gaussian_log_prob(c, a, log_var=2 * b, reduction="sum"), posterior.log_prob(c).sum())
    assert_close(kl(a, b, c, d), kl_divergence(posterior, prior))
    assert_close(gaussian_kl(a, log_var=2 * b, prior_loc=c, prior_log_var=2 * d), kl_divergence(posterior, prior))
    assert_close(gaussian_kl(a, log_scale=b, reduction="mean"), kl_divergence(posterior, Normal(0, 1)).mean())


@pytest.mark.parametrize("log_scale", [-1e4, -200, -60, 60, 200, 1e4])
def test_extreme_scales_give_finite_values_and_gradients(log_scale):
    loc, width = torch.zeros((), requires_grad=True), torch.tensor(float(log_scale), requires_grad=True)
    density, divergence = gaussian_log_prob(0.0, loc, log_scale=width), kl(loc, width, 0.0, width)
    (density + divergence).backward()
    assert density.item() == pytest.approx(-log_scale - 0.5 * math.log(2 * math.pi))
    assert (divergence, loc.grad, width.grad) == (0, 0, -1)


def test_kl_of_nearly_equal_distributions_is_never_negative():
    assert (gaussian_kl(0.0, log_var=torch.randn(10_000) * torch.logspace(-12, -2, 10_000)) >= 0).all()


@pytest.mark.parametrize("mix", [mixup, cutmix])
@pytest.mark.parametrize("space", [(9,), (5, 7), (3, 4, 5)])
def test_label_weights_are_the_true_shares_of_each_sample(mix, space):
    # Channel k is lit in class k alone, so a channel's mean is that class's share of the sample.
    inputs = F.one_hot(LABELS).float().view(4, 4, *[1] * len(space)).repeat(1, 1, *space)
    original, own_shares = inputs.clone(), set()
    for _ in range(30):
        mixed, target = mix(inputs, LABELS, 4)
        assert_close(target, mixed.flatten(2).mean(2))
        own_shares.add(target[0, 0].item())
    assert len(own_shares) > 3 and torch.equal(inputs, original)


def test_mixup_weights_have_the_moments_of_their_beta_distribution():
    shares = torch.stack([mixup(torch.eye(2), torch.arange(2), 2, alpha=0.5)[1][0, 0] for _ in range(1000)])
    assert (shares.mean().item(), shares.var().item()) == pytest.approx((0.5, 0.125), rel=0.1)


@pytest.mark.parametrize("mix", [mixup, cutmix])
@pytest.mark.parametrize(("batch", "alpha"), [(4, 0), (1, 1.0), (0, 1.0)])
def test_nothing_is_mixed_without_alpha_or_a_partner(mix, batch, alpha):
    inputs = torch.randn(batch, 1, 4)
    assert_close(mix(inputs, LABELS[:batch], 4, alpha=alpha), (inputs, torch.eye(4)[LABELS[:batch]]), rtol=0, atol=0)


def test_mixing_continues_exactly_after_a_resume(tmp_path):
    def train(folder, crash_at=None):
        seen = {}
        with sl.Run(tmp_path / folder, seed=0, save_every=1, progress=False, device="cpu") as run:
            for step in run.steps(5):
                if step == crash_at:
                    raise KeyError
                seen[step] = cutmix(*mixup(torch.arange(256.0).view(4, 1, 8, 8), LABELS, 4), 4)
        return seen

    whole = train("whole")
    with pytest.raises(KeyError):
        train("resumed", crash_at=3)
    resumed = train("resumed")
    assert 0 not in resumed and 4 in resumed
    assert_close(resumed, {step: whole[step] for step in resumed}, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: cross_entropy((x,), LABELS), "logits must be a tensor"),
        (lambda x: cross_entropy(x, LABELS.float()), r"target\.long"),
        (lambda x: cross_entropy(x, LABELS[:2]), r"need labels of shape \(4,\)"),
        (lambda x: cross_entropy(x, LABELS, dim=2), "no classes along"),
        (lambda x: cross_entropy(x, LABELS, smoothing=True), "from 0 to 1"),
        (lambda x: cross_entropy(x, LABELS, smoothing=math.nan), "from 0 to 1"),
        (lambda x: cross_entropy(x, LABELS, reduction="avg"), "'avg'"),
        (lambda x: mixup(x.byte(), LABELS, 4), "to float"),
        (lambda x: mixup(x, LABELS[:2], 4), "need integer labels"),
        (lambda x: mixup(x, LABELS, 4, alpha=-1), "alpha must"),
        (lambda x: cutmix(x, LABELS, 4), "or use mixup"),
        (lambda x: gaussian_kl(x), "neither"),
        (lambda x: gaussian_kl(x, log_var=x, prior_log_var=x, prior_log_scale=x), "prior_log_var=.*both"),
        (lambda x: gaussian_log_prob(x, x.T, log_var=0), r"loc \(5, 4\)"),
    ],
)
def test_bad_arguments_say_what_to_change(call, message):
    with pytest.raises(UsageError, match=message):
        call(torch.zeros(4, 5))
