import copy
import logging
import math
import pickle
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.classic_cases import assert_matches, cases
from torch.utils.data import DataLoader, IterableDataset

from steadyloop.classic import meters
from steadyloop.classic.meters import MetricLogger, SmoothedValue
from steadyloop.errors import UsageError


class Elsewhere(torch.Tensor):
    """Takes the path of a tensor on an accelerator."""

    is_cpu = False


@pytest.fixture
def report(monkeypatch, caplog):
    def run(items, print_freq=1, header="T", delimiter="  ", seconds=2.0, cuda=False):
        clock = SimpleNamespace(now=time.time() // 1)
        monkeypatch.setattr(meters, "time", SimpleNamespace(time=lambda: clock.now))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
        logger = MetricLogger(delimiter)
        with caplog.at_level(logging.INFO):
            for item in logger.log_every(items, print_freq, header):
                clock.now += seconds
                logger.update(loss=float(item))
        return caplog.messages

    return run


@cases("SmoothedValue")
def test_a_meter_meets_the_contract(case):
    meter = SmoothedValue(**case["inputs"]["init"])
    for value, n in case["inputs"]["updates"]:
        meter.update(math.nan if value == "nan" else value, n)
    found = {name: str(meter) if name == "str" else getattr(meter, name) for name in case["expected"]}
    assert_matches(found, case["expected"])


@cases("MetricLogger")
def test_a_logger_meets_the_contract(case):
    def decoded(value):
        if not isinstance(value, dict):
            return value
        return torch.tensor(value["tensor"]) if "tensor" in value else np.float32(value["numpy.float32"])

    def play(init, updates, read):
        logger = MetricLogger(**init)
        for values in updates:
            logger.update(**{name: decoded(value) for name, value in values.items()})
        if read == "attribute nope":
            return logger.nope
        return str(logger) if read == "str" else [str(copy.deepcopy(logger)), str(pickle.loads(pickle.dumps(logger)))]

    if isinstance(case["expected"], dict):
        kinds = {"AttributeError": AttributeError, "AssertionError": AssertionError}
        with pytest.raises(kinds[case["expected"]["raises"]]):
            play(**case["inputs"])
    else:
        assert play(**case["inputs"]) == case["expected"]


@cases("MetricLogger.log_every")
def test_progress_lines_meet_the_contract(case, report):
    given = SimpleNamespace(**case["inputs"])
    items = range(given.items) if given.sized else iter(range(given.items))
    assert report(items, given.print_freq, given.header, given.delimiter, given.seconds_per_item) == case["expected"]


def test_statistics_equal_those_of_torch():
    rng, meter, values, weights = random.Random(0), SmoothedValue(window_size=6), [], []
    for _ in range(50):
        values.append(rng.uniform(0, 1e5))
        weights.append(rng.randint(1, 9))
        meter.update(values[-1], weights[-1])
        window = torch.tensor(values[-6:])
        assert (meter.median, meter.max, meter.value) == (window.median().item(), max(values[-6:]), values[-1])
        assert meter.avg == pytest.approx(window.mean().item())
        assert meter.global_avg == pytest.approx(np.average(values, weights=weights))


def test_an_empty_meter_reads_nan_and_infinities_keep_their_median():
    meter = SmoothedValue(fmt="{median} {avg} {global_avg} {max} {value}")
    assert str(meter) == "nan nan nan nan nan"
    for value in (math.inf, 1.0, -math.inf):
        meter.update(value)
    assert meter.median == 1.0
    meter.update(math.nan)
    assert math.isnan(meter.median)


def test_update_does_not_read_from_the_device():
    logger = MetricLogger()
    logger.update(loss=torch.ones((), device="meta"))
    with pytest.raises(NotImplementedError, match="meta"):
        str(logger)


@pytest.mark.parametrize("device", ["elsewhere", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_values_on_a_device_count_in_order_and_as_they_were_at_the_call(device):
    value = torch.ones(1).as_subclass(Elsewhere) if device == "elsewhere" else torch.ones(1, device=device)
    logger = MetricLogger()
    logger.update(loss=value)
    value += 1
    logger.update(loss=5)
    logger.loss.update(value, n=value.long())
    for clone in (pickle.loads(pickle.dumps(logger)), copy.deepcopy(logger), logger):
        assert (list(clone.loss.deque), clone.loss.total, clone.loss.count) == ([1, 5, 2], 10, 4)


def test_a_meter_that_is_never_read_holds_a_bounded_number_of_tensors(monkeypatch):
    monkeypatch.setattr(meters, "MAX_UNREAD", 4)
    meter = SmoothedValue()
    for _ in range(10):
        meter.update(torch.ones(()).as_subclass(Elsewhere))
    assert (len(meter._unread), meter.count) == (2, 10)


def test_numpy_scalars_and_tensors_of_any_real_type_are_numbers():
    logger = MetricLogger()
    for value in (np.float32(1), np.int64(1), True, torch.tensor(True), torch.ones(1, 1).bfloat16().requires_grad_()):
        logger.update(x=value)
    assert str(logger) == "x: 1.0000 (1.0000)"


@pytest.mark.parametrize("value", ["1", None, torch.ones(2), torch.ones(0), torch.tensor(1j)])
def test_what_is_no_number_is_refused_by_name(value):
    logger = MetricLogger()
    with pytest.raises(TypeError, match="'loss' is a") as caught:
        logger.update(loss=value)
    assert isinstance(caught.value, AssertionError)
    assert not logger.meters


def test_a_meter_of_the_users_own_gets_plain_numbers():
    seen, logger = [], MetricLogger()
    logger.add_meter("x", SimpleNamespace(update=seen.append))
    logger.update(x=torch.ones(()).as_subclass(Elsewhere))
    assert [type(value) for value in seen] == [float]


def test_a_loader_over_a_stream_is_reported_under_a_literal_header(report):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter([3])

    assert report(DataLoader(Stream()), header="{x} %s") == [
        "{x} %s  [0/?]  eta: ?  loss: 3.0000 (3.0000)  time: 2.0000  data: 0.0000",
        "{x} %s Total time: 0:00:02 (2.0000 s / it)",
    ]


def test_the_last_item_is_reported_with_peak_memory_when_there_is_a_gpu(report, monkeypatch):
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 3 * 2**20)
    line = report([1] * 10, print_freq=50, cuda=True)[1]
    assert line == "T  [ 9/10]  eta: 0:00:02  loss: 1.0000 (1.0000)  time: 2.0000  data: 0.0000  max mem: 3"


def test_no_items_give_only_the_total_and_a_frequency_of_zero_is_refused(report):
    assert report([]) == ["T Total time: 0:00:00 (0.0000 s / it)"]
    with pytest.raises(UsageError, match="print_freq is 0"):
        report([1], print_freq=0)
