import pytest
import torch
from support.runs import die_at, killed, quiet_run
from torch.optim import SGD, lr_scheduler

import steadyloop as sl
from steadyloop.errors import UsageError


def sgd(rate):
    return SGD([torch.zeros(1)], lr=rate)


def rates(scheduler, count, group=0):
    seen = []
    for _ in range(count):
        seen.append(float(scheduler.optimizer.param_groups[group]["lr"]))
        scheduler.optimizer.step()
        scheduler.step()
    return seen


@pytest.mark.parametrize(("group", "rate"), [(0, 1.0), (1, 0.02)])
def test_each_group_follows_torchs_line_and_cosine_and_then_stays_at_its_floor(group, rate):
    optimizer = SGD([{"params": [torch.zeros(1)]}, {"params": [torch.zeros(1)], "lr": torch.tensor(0.02)}], lr=1.0)
    expected = rates(lr_scheduler.LinearLR(sgd(rate), 1 / 5, total_iters=4), 4)
    expected += rates(lr_scheduler.CosineAnnealingLR(sgd(rate), 10, eta_min=rate / 10), 10) + [rate / 10] * 20
    assert rates(sl.WarmupCosine(optimizer, 4, 14, floor=0.1), 34, group) == pytest.approx(expected)


def test_either_phase_may_be_empty_and_a_group_may_join_later():
    assert rates(sl.WarmupCosine(sgd(1.0), 0, 2), 4) == pytest.approx([1, 0.5, 0, 0])
    scheduler = sl.WarmupCosine(sgd(1.0), 3, 3)
    scheduler.optimizer.add_param_group({"params": [torch.zeros(1)], "lr": 4.0})
    assert rates(scheduler, 4, group=1)[1:] == [2, 3, 0]


def test_a_finished_run_that_is_extended_follows_the_new_total(folder):
    def script(total, die=None):
        with quiet_run(folder, {"total": total}, save_every=1, allow_change="total") as run:
            scheduler = sl.WarmupCosine(optimizer := sgd(1.0), 2, total)
            run.track(opt=optimizer, scheduler=scheduler)
            for _ in run.steps(total):
                die_at(run, die)
                run.log(lr=rates(scheduler, 1)[0])

    script(5)
    killed(script, 10, 7)
    script(10)
    short, long = (rates(sl.WarmupCosine(sgd(1.0), 2, total), total) for total in (5, 10))
    assert [row["lr"] for row in sl.read_run(folder).history] == short + long[5:]


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"warmup": 0.1}, "warmup.*integer"),
        ({"total": 0}, "total.*at least 1"),
        ({"warmup": 11}, "warmup is 11 and total only 10"),
        ({"floor": 2}, "fraction"),
        ({"optimizer": sl.Optimizers(sgd(1.0))}, "Schedulers"),
    ],
)
def test_mistakes_name_their_remedy(change, match):
    with pytest.raises(UsageError, match=match):
        sl.WarmupCosine(**{"optimizer": sgd(1.0), "warmup": 1, "total": 10} | change)
