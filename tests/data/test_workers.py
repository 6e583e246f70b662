import gc
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import weakref
from contextlib import suppress
from pathlib import Path

import pytest
from support.data_sources import Noisy, Pids, ids, run
from torch.utils.data import DataLoader, get_worker_info

from steadyloop.data.adapt import as_loader
from steadyloop.data.feed import Feed
from steadyloop.data.loader import Loader


@pytest.fixture
def workers():
    """Lists the live child processes that this test has started."""
    earlier = set(multiprocessing.active_children())
    return lambda: set(multiprocessing.active_children()) - earlier


@pytest.mark.skipif(os.name != "posix", reason="needs process groups")
@pytest.mark.parametrize(
    ("ending", "methods"), [("exits", ["spawn", "fork"]), ("killed", ["fork"]), ("killed", ["forkserver"])]
)
def test_workers_survive_stop_signals_under_any_start_method_and_end_with_their_parent(ending, methods):
    job = subprocess.Popen(
        [sys.executable, "-m", "support.signalled_loader", ending, *methods],
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        # The workers share these pipes, so this returns only when the last of them has gone.
        output, errors = job.communicate(timeout=180)
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        raise
    assert job.returncode == (0 if ending == "exits" else -signal.SIGKILL), errors
    assert "Traceback" not in errors
    report = json.loads(output)
    assert report["received"] == 3 and len(report["workers"]) == 2
    expected = run(Feed(Loader(Noisy(10), 2, True), 5, steps=40))[3:]
    assert report["batches"] == dict.fromkeys(methods, expected)


def test_workers_run_where_there_is_no_sigusr1_or_signal_mask(monkeypatch):
    monkeypatch.delattr(signal, "SIGUSR1", raising=False)
    monkeypatch.delattr(signal, "pthread_sigmask", raising=False)
    assert run(Feed(Loader(Noisy(6), 2, num_workers=1), 5)) == run(Feed(Loader(Noisy(6), 2), 5))


def test_no_worker_is_left_after_a_pass_or_a_break(workers):
    loader = Loader(Pids(8), num_workers=2)
    assert len({int(pid) for pid in loader} - {os.getpid()}) == 2
    assert not workers()
    for _ in loader:
        assert len(workers()) == 2
        break
    assert not workers()


@pytest.mark.parametrize("persistent", [False, True])
def test_no_worker_is_left_after_the_dataset_raises(workers, persistent):
    loader = Loader(Pids(8, fails_at=3), num_workers=2, persistent_workers=persistent)
    with pytest.raises(OSError, match="unreadable sample") as kept_traceback:
        list(loader)
    assert kept_traceback.tb and not workers()


def test_closing_ends_workers_that_are_stuck_in_a_read(workers):
    feed = Feed(Loader(Pids(8, stuck_at=1), num_workers=2), 5)
    items = iter(feed)
    next(items)
    feed.close()
    feed.close()
    assert not workers() and list(items) == []


def test_a_stuck_worker_times_out(workers):
    with pytest.raises(RuntimeError, match="timed out"):
        list(Loader(Pids(8, stuck_at=0), num_workers=1, timeout=0.1))
    assert not workers()


def test_persistent_workers_serve_pass_after_pass_and_go_with_their_dataloader(workers):
    source = DataLoader(Noisy(12), 2, shuffle=True, num_workers=2, persistent_workers=True)
    next(iter(Feed(as_loader(source), 1)))
    first = workers()
    for key in (2, 3):
        assert run(Feed(as_loader(source), key)) == run(Feed(Loader(Noisy(12), 2, True), key))
    assert len(first) == 2 and workers() == first
    del source
    assert not workers()


def test_two_passes_over_a_persistent_loader_can_overlap(workers):
    loader = Loader(Noisy(6), 2, num_workers=1, persistent_workers=True)
    pairs = list(zip(Feed(loader, 1), Feed(loader, 2), strict=True))
    assert ids(a for a, _ in pairs) == ids(b for _, b in pairs) == list(range(6))
    loader.close()
    assert not workers()


def mark_dataset(worker):
    get_worker_info().dataset[0] = 100 + worker


def test_worker_init_fn_sees_the_users_dataset():
    loader = Loader([0], sampler=[0, 0], num_workers=2, worker_init_fn=mark_dataset)
    assert [int(batch) for batch in loader] == [100, 101]


class Collecting:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        gc.collect()
        return [len(self.freed), gc.isenabled()]


def test_a_forked_worker_never_frees_the_garbage_of_its_parent():
    """That of an earlier run holds DDP's reducer, whose threads do not exist in the worker."""
    data, garbage = Collecting(), Collecting()
    data.freed, garbage.itself = [], garbage
    gc.collect()  # It is old now, and stays until the next full collection.
    weakref.finalize(garbage, data.freed.append, 1)
    del garbage
    assert list(Loader(data, None, num_workers=1, multiprocessing_context="fork")) == [[0, True]]
