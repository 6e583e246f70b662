import math

import pytest
import torch
from sklearn.metrics import top_k_accuracy_score

from steadyloop import Mean, accuracy
from steadyloop.errors import UsageError


def test_batches_of_unequal_size_add_up_to_the_mean_of_all_samples():
    assert float(Mean(0.0, 3) + Mean(4.0, 1)) == 1.0


def test_half_precision_totals_add_exactly():
    assert sum(Mean(torch.ones((), dtype=torch.bfloat16), torch.tensor(1)) for _ in range(1000)).value == 1.0


def test_a_mean_of_nothing_is_nan_and_a_mean_formats_like_a_number():
    assert math.isnan(Mean().value)
    assert f"{Mean(1, 3):.1%}" == "33.3%"


def test_a_total_per_sample_is_refused():
    with pytest.raises(UsageError, match=r"values\.sum"):
        Mean(torch.ones(3), 3)


@pytest.mark.parametrize("k", [1, 3])
def test_accuracy_agrees_with_scikit_learn_for_every_form_of_target(k):
    generator = torch.Generator().manual_seed(0)
    logits, target = torch.randn(60, 5, generator=generator), torch.randint(5, (60,), generator=generator)
    expected = pytest.approx(top_k_accuracy_score(target, logits, k=k))
    assert float(accuracy(logits, target, k)) == expected
    assert float(accuracy(logits, target[:, None], k)) == expected
    assert float(accuracy(logits, torch.eye(5)[target], k)) == expected
    assert float(accuracy(logits.view(6, 10, 5), target.view(6, 10), k)) == expected
    assert float(accuracy(logits.view(6, 10, 5).mT, target.view(6, 10), k, dim=1)) == expected


def test_ignored_labels_do_not_count_and_nan_predictions_are_wrong():
    logits = torch.tensor([[1.0, 0.0], [1.0, 0.0], [math.nan, 0.0]])
    result = accuracy(logits, torch.tensor([0, -100, 0]))
    assert (result.total, result.count) == (1, 2)


@pytest.mark.parametrize(("logits", "target"), [((4, 3), (5,)), ((4, 1), (4,)), ((2, 3, 7), (2, 7))])
def test_shapes_that_would_broadcast_to_a_wrong_accuracy_are_refused(logits, target):
    with pytest.raises(UsageError, match="accuracy"):
        accuracy(torch.zeros(logits), torch.zeros(target, dtype=torch.long))
