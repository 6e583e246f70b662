import pytest
import torch
from support.runs import Killed, quiet_run
from torch.optim import optimizer as torch_optimizers

import steadyloop as sl

WARNING = "steps in this run but is not tracked"


def adam():
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    return torch.optim.Adam([weight])


class Holder:
    def __init__(self, optimizer):
        self.inner = optimizer

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


@pytest.mark.parametrize("with_scheduler", [False, True])
def test_untracked_optimizers_get_one_warning(folder, capsys, with_scheduler):
    with quiet_run(folder) as run:
        one, other = adam(), adam()
        if with_scheduler:  # It refers to its optimizer, but does not save it.
            run.track(a=torch.optim.lr_scheduler.StepLR(one, 1), b=torch.optim.lr_scheduler.StepLR(other, 1))
        for _ in run.steps(5):
            one.step()
            other.step()
    assert capsys.readouterr().err.count(f"(Adam) {WARNING}") == 1
    assert WARNING in (folder / "log.txt").read_text()


@pytest.mark.parametrize("wrap", [lambda x: x, Holder, lambda x: sl.Optimizers([x])])
def test_a_tracked_optimizer_gets_no_warning_also_within_another_object(folder, capsys, wrap):
    with quiet_run(folder) as run:
        optimizer = adam()
        run.track(opt=wrap(optimizer))
        for _ in run.steps(5):
            optimizer.step()
    assert WARNING not in capsys.readouterr().err


def test_throw_away_optimizers_and_those_outside_the_loops_get_no_warning(folder, capsys):
    with quiet_run(folder) as run:
        outside = adam()
        outside.step()
        for _ in run.steps(20):
            inner = adam()
            inner.step()
            inner.step()
            del inner  # The next one may get its id.
        outside.step()
    assert WARNING not in capsys.readouterr().err


def test_a_run_leaves_no_hook_on_optimizers_however_it_ends(folder, reference):
    before = dict(torch_optimizers._global_optimizer_post_hooks)
    with quiet_run(folder):
        assert len(torch_optimizers._global_optimizer_post_hooks) == len(before) + 1
    with pytest.raises(Killed), quiet_run(reference):
        raise Killed
    assert torch_optimizers._global_optimizer_post_hooks == before
