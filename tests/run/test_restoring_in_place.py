"""A resume fills the optimizer's tensors and the gradients that exist, and says so when memory runs out."""

import pytest
import torch
from support.runs import assert_same_run, die_at, killed, quiet_run
from torch import nn

import steadyloop as sl


def warmed_up(folder, die=None, config=None, *, own_rates=False, base=0.1):
    """As before a CUDA graph is captured, which then uses the addresses that it saw."""
    with quiet_run(folder, config, save_every=1, allow_change=["base"]) as run:
        model, rate = run.parallel(nn.Linear(2, 2)), torch.tensor(base, device=run.device)
        groups = [{"params": [parameter]} for parameter in model.parameters()]
        optimizer = torch.optim.AdamW(groups, lr=rate, capturable=rate.is_cuda, foreach=False)

        def update():
            optimizer.zero_grad(set_to_none=False)
            model(torch.randn(3, 2, device=run.device)).square().sum().backward()
            optimizer.step()

        def tensors():
            return [x for p in model.parameters() for x in (p.grad, *optimizer.state[p].values())]

        update()
        held = tensors()
        run.track(model=model, opt=optimizer)
        for _ in run.epochs(2):
            for _ in run.steps(3):
                die_at(run, die)
                assert all(now is was for now, was in zip(tensors(), held, strict=True))
                update()
                if own_rates:
                    for factor, group in zip((0.5, 0.9), optimizer.param_groups, strict=True):
                        group["lr"] = group["lr"] * factor
                else:
                    assert all(group["lr"] is rate for group in optimizer.param_groups)
                    rate.mul_(0.9)
    return rate


@pytest.mark.parametrize("own_rates", [False, True], ids=["one rate, changed in place", "rates that part"])
def test_moments_gradients_and_a_tensor_rate_stay_the_same_tensors(folder, reference, each_device, own_rates):
    warmed_up(reference, own_rates=own_rates)
    killed(warmed_up, folder, 4, own_rates=own_rates)
    warmed_up(folder, own_rates=own_rates)
    assert_same_run(folder, reference)


def test_an_allowed_change_of_a_tensor_rate_is_made_in_place_too(folder, each_device):
    killed(warmed_up, folder, 4, {"base": 0.1})
    assert warmed_up(folder, None, {"base": 0.2}, base=0.2).item() == pytest.approx(0.2 * 0.9**6)


def holding_on(folder, die=None):
    """The script keeps its base rate and its first gradient, which training replaces. Epochs are written with range."""
    with quiet_run(folder, save_every=1) as run:
        model, base = run.parallel(nn.Linear(2, 2)), torch.tensor(0.1)
        optimizer = torch.optim.Adam(model.parameters(), lr=base, foreach=False)
        model(torch.ones(2, device=run.device)).sum().backward()
        first = model.weight.grad
        run.track(model=model, opt=optimizer)
        for _ in range(8):
            for _ in run.steps(2):
                die_at(run, die)
                if run.step in (0, 14):
                    optimizer.param_groups[0]["lr"] = base * 0.5
                optimizer.zero_grad()
                (model.weight * first).square().sum().backward()
                optimizer.step()


@pytest.mark.parametrize("step", [1, 4, 13])
def test_tensors_that_training_has_replaced_are_left_to_the_script(folder, reference, each_device, step):
    holding_on(reference)
    killed(holding_on, folder, step)
    holding_on(folder)
    assert_same_run(folder, reference)


def test_what_an_earlier_loop_made_is_filled_in_place_in_a_later_one(folder, reference):
    def train(folder, die=None):
        with quiet_run(folder, save_every=1) as run:
            model = nn.Linear(2, 2)
            run.track(model=model, opt=(optimizer := torch.optim.Adam(model.parameters())))
            for _ in range(2):
                held = optimizer.state[model.weight].get("exp_avg")
                for _ in run.steps(3):
                    die_at(run, die)
                    optimizer.zero_grad()
                    model(torch.randn(2)).sum().backward()
                    optimizer.step()
            assert optimizer.state[model.weight]["exp_avg"] is held

    train(reference)
    killed(train, folder, 4)
    train(folder)
    assert_same_run(folder, reference)


@pytest.mark.cuda
@pytest.mark.parametrize(("kind", "device", "later"), [("Adam", "cuda", {"capturable": True}), ("ASGD", "cpu", {})])
def test_state_follows_a_new_device_or_a_setting_that_needs_one(folder, kind, device, later):
    for steps, place, options in [(1, "cuda", {}), (2, device, later)]:
        with quiet_run(folder, {"steps": steps}, allow_change=["steps"], device=place) as run:
            model = run.parallel(nn.Linear(2, 2))
            run.track(model=model, opt=(optimizer := getattr(torch.optim, kind)(model.parameters(), **options)))
            for _ in run.steps(steps):
                model(torch.ones(2, device=place)).sum().backward()
                optimizer.step()
    assert {x.device.type for x in optimizer.state[model.weight].values()} == {device}


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["NAdam", "ASGD", "AdamW", "RAdam", "Adagrad"])
def test_each_state_tensor_comes_back_on_the_device_that_it_was_on(folder, kind):
    def train(steps):
        with quiet_run(folder) as run:
            model = run.parallel(nn.Linear(2, 2))
            run.track(model=model, opt=(optimizer := getattr(torch.optim, kind)(model.parameters())))
            for _ in run.steps(steps):
                model(torch.ones(2, device="cuda")).sum().backward()
                optimizer.step()
        return {key: value.device for key, value in optimizer.state[model.weight].items()}

    assert train(1) == train(2)


class Hungry(torch.optim.SGD):
    def load_state_dict(self, state):
        if self.param_groups[0]["params"][0].is_cuda:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        torch.empty(1 << 60, dtype=torch.uint8)


def test_running_out_of_memory_in_a_restore_never_advises_a_fresh_start(folder, each_device, capsys):
    def train(die=None):
        with quiet_run(folder, save_every=1) as run:
            model = run.parallel(nn.Linear(2, 2))
            run.track(model=model, opt=Hungry(model.parameters()))
            for _ in run.steps(3):
                die_at(run, die)

    killed(train, 2)
    with pytest.raises(RuntimeError, match="memory") as raised:
        train()
    said = "".join([str(raised.value), *getattr(raised.value, "__notes__", []), capsys.readouterr().err])
    assert "The checkpoint is intact" in said and "fresh" not in said and "not fit" not in said
    assert sl.read_run(folder).checkpoints[-1].step == 2


def test_a_gradient_of_one_element_is_not_taken_for_one_that_the_script_keeps(folder, capsys):
    def script(die):
        with quiet_run(folder, save_every=3) as run:
            optimizer = torch.optim.SGD((critic := torch.nn.Linear(2, 1)).parameters(), 0.1)
            run.track(critic=critic, opt=optimizer)
            for _ in range(2):
                for _ in run.steps(4):
                    die_at(run, die)
                    optimizer.zero_grad()
                    critic(torch.ones(2)).backward()
                    optimizer.step()

    killed(script, 4)
    script(None)
    assert "reads gradients" not in capsys.readouterr().err
