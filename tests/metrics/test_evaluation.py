import pytest
import torch
from support.runs import assert_identical, points, quiet_run, score
from torch import nn
from torch.utils.data import DataLoader

import steadyloop as sl
from steadyloop import randomness
from steadyloop.errors import UsageError

VALUES = torch.tensor([0.0, 0.0, 0.0, 4.0])


@pytest.mark.parametrize("make_loader", [sl.Loader, DataLoader])
def test_every_form_of_score_counts_each_sample_once(make_loader):
    def forms(model, x):
        return {
            "mean": x.mean(),
            "each": x,
            "sum": sl.Mean(x.sum(), len(x)),
            "more": {"float": x.mean().item()},
        }

    loader = make_loader(VALUES, batch_size=3, shuffle=True, drop_last=True)
    expected = dict.fromkeys(["mean", "each", "sum", "more/float"], 1.0)
    assert sl.evaluate(nn.Identity(), loader, forms) == pytest.approx(expected)


def test_steps_ends_the_pass_early_and_never_repeats_a_sample():
    loader = sl.Loader(VALUES, batch_size=3)
    assert [sl.evaluate(None, loader, lambda _, x: {"x": x}, steps)["x"] for steps in (1, 9)] == [0, 1]


def test_the_model_its_modes_and_the_random_state_are_left_as_found():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout())
    model[2].eval()
    before = ({key: x.clone() for key, x in model.state_dict().items()}, randomness.get_state())

    def noisy(model, batch):
        assert not any(layer.training for layer in model.modules())
        assert not torch.is_grad_enabled()
        return score(model, batch) | {"noise": torch.rand(())}

    sl.evaluate(model, sl.Loader(points(), batch_size=4, shuffle=True), noisy)
    assert_identical((dict(model.state_dict()), randomness.get_state()), before)
    assert [layer.training for layer in model] == [True, True, False]


def test_predict_gives_dataset_order_even_from_a_shuffled_loader():
    loader = sl.Loader(torch.arange(7), batch_size=3, shuffle=True, drop_last=True)
    found = sl.predict(None, loader, lambda _, x: {"twice": 2 * x, "text": [str(i) for i in x.tolist()]})
    assert (found["twice"].tolist(), "".join(found["text"])) == ([0, 2, 4, 6, 8, 10, 12], "0123456")


def test_a_run_logs_its_evaluation_and_two_predictions_draw_different_noise(folder):
    loader = sl.Loader(VALUES, batch_size=3)
    with quiet_run(folder) as run:
        assert run.evaluate(None, loader, lambda _, x: {"x": x}, name="test") == {"x": 1.0}
        first, second = (run.predict(None, loader, lambda _, x: torch.rand_like(x)) for _ in range(2))
    assert not torch.equal(first, second)
    assert sl.read_run(folder).history[0]["test/x"] == 1.0


@pytest.mark.parametrize(
    ("fn", "match"),
    [(lambda _, x: x.mean(), "must return a dict"), (lambda _, x: {"x": x[:, None]}, r"\(3, 1\)")],
)
def test_a_score_of_the_wrong_form_says_what_to_return(fn, match):
    with pytest.raises(UsageError, match=match):
        sl.evaluate(None, sl.Loader(VALUES, batch_size=3), fn)


@pytest.mark.parametrize("visit", [sl.evaluate, sl.predict])
def test_a_score_that_is_no_function_is_a_type_error_with_the_remedy(visit):
    with pytest.raises(TypeError, match=r"a dict, but must be a function of \(model, batch\)") as raised:
        visit(nn.Identity(), sl.Loader(VALUES), {"acc": sl.accuracy})
    assert isinstance(raised.value, UsageError)
