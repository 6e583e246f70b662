"""Our part of a step never waits for the GPU, and what is copied without waiting still arrives whole."""

import functools

import pytest
import torch
from gpu import checks
from gpu.checks import BATCH, STEPS
from support.runs import logged, points, quiet_run
from torch import nn
from torch.utils.data import DataLoader

import steadyloop as sl

pytestmark = pytest.mark.cuda

STEPPERS = {
    "plain": {},
    "clipped": {"clip": 1.0},
    "bf16": {"precision": "bf16"},
    "micro-batches": {"micro_batch": 4},
    "automatic micro-batches": {"micro_batch": "auto"},
    "a Mean": {"mean": True},
    "fused": {"optimizer": functools.partial(torch.optim.AdamW, fused=True)},
    "pieces": {"pieces": 4, "clip": 1.0, "mean": True},
    "all at once": {"precision": "bf16", "clip": 1.0, "micro_batch": 4, "mean": True},
}
LOADERS = {
    "pinned": lambda data: sl.Loader(data, BATCH, pin_memory=True),
    "samples": lambda data: sl.Loader(list(data), BATCH, shuffle=True),
    "a worker": lambda data: sl.Loader(list(data), BATCH, num_workers=1, pin_memory=True),
    "DataLoader": lambda data: DataLoader(data, BATCH, shuffle=True),
    "data on the GPU": lambda data: sl.Loader(on_gpu(data), BATCH, shuffle=True),
    "a sampler over data on the GPU": lambda data: sl.Loader(on_gpu(data), BATCH, sampler=range(len(data))[::-1]),
}


def on_gpu(data):
    return tuple(x.cuda() for x in data.tensors)


@pytest.mark.parametrize("name", STEPPERS)
def test_an_update_with_its_average_and_its_log_never_waits(folder, name):
    checks.steps_never_wait(folder, **STEPPERS[name])


@pytest.mark.parametrize("name", LOADERS)
def test_fetching_a_batch_never_waits(folder, name):
    checks.steps_never_wait(folder, LOADERS[name](points(STEPS * BATCH)))


@pytest.mark.parametrize("side", [False, True], ids=["default stream", "side stream"])
def test_a_snapshot_holds_the_work_that_was_queued_before_it(side):
    with torch.cuda.stream(torch.cuda.Stream() if side else None):
        checks.a_snapshot_holds_the_work_that_was_queued_before_it()


@pytest.mark.parametrize("pin", [False, True], ids=["pageable", "pinned"])
def test_batches_and_logged_values_arrive_whole_when_the_host_runs_ahead(folder, pin):
    data, seen = torch.arange(6 * 4096).view(6, 4096), []
    with quiet_run(folder) as run:
        for batch in run.batches(sl.Loader(data, 1, pin_memory=pin)):
            checks.lag()
            seen.append(batch.clone())
            run.log(last=batch.max())
    assert seen[0].is_cuda and torch.equal(torch.cat(seen).cpu(), data)
    assert logged(folder, "last") == data[:, -1].tolist()


@pytest.mark.real_gpu
def test_automatic_micro_batches_halve_until_they_fit_in_memory():
    model = nn.Linear(1, 1, bias=False, device="cuda")
    stepper = sl.Stepper(model, torch.optim.SGD(model.parameters()), micro_batch="auto")
    card = torch.cuda.get_device_properties(0).total_memory

    def loss_of(x):
        if len(x) > 2:
            torch.empty(2 * card, dtype=torch.uint8, device="cuda")
        return model(x).mean()

    stepper(loss_of, torch.arange(8.0, device="cuda")[:, None])
    assert (stepper.micro_batch, model.weight.grad.item()) == (2, 3.5)
