import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.data_sources import Noisy, ids, noise, plain, run
from torch.utils.data import Subset, TensorDataset, default_collate

from steadyloop.data.feed import Feed
from steadyloop.data.loader import Loader
from steadyloop.errors import UsageError
from steadyloop.randomness import get_state

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def noisy_collate(samples):
    return [*default_collate(samples), noise()]


def test_resuming_twice_in_an_epoch_gives_each_sample_once_in_the_same_order():
    def feed(start):
        return Feed(Loader(Noisy(20), 2, shuffle=True), key=5, start=start)

    whole = ids(feed(0))
    assert sorted(whole) == list(range(20)) != whole
    assert ids(feed(0))[:8] + ids(feed(4))[:2] + ids(feed(5)) == whole


def test_resuming_at_the_end_of_a_pass_neither_repeats_it_nor_skips_the_next():
    loader = Loader(Noisy(20), 2, shuffle=True)
    assert run(Feed(loader, 5, start=10)) == []
    whole = run(Feed(loader, 5, steps=30))
    assert len(whole) == 30 and whole[:10] == run(Feed(loader, 5)) != whole[10:20]
    assert run(Feed(loader, 5, steps=30, start=10)) == whole[10:]


@pytest.mark.parametrize("workers", [0, 2, 3])
def test_samples_and_collator_draw_the_same_after_a_resume_with_any_worker_count(workers):
    def feed(workers, start):
        return Feed(Loader(Noisy(11), 2, True, False, workers, noisy_collate), 5, start=start, steps=14)

    before = plain(get_state())
    assert run(feed(workers, 3)) == run(feed(2, 0))[3:]
    assert plain(get_state()) == before
    assert feed(workers, 3).signature == feed(0, 0).signature


def test_a_seek_reads_no_skipped_sample():
    dataset = Noisy(10**9)
    seen = ids(Feed(Loader(dataset, 4, shuffle=True), 5, start=10**9 // 4 - 2))
    assert dataset.reads == seen and len(seen) == 8


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    length=st.integers(6, 20),
    size=st.integers(1, 6),
    flags=st.tuples(st.booleans(), st.booleans()),
    in_memory=st.booleans(),
    steps=st.none() | st.integers(0, 15),
    start=st.integers(0, 16),
)
def test_seeking_equals_skipping(length, size, flags, in_memory, steps, start):
    loader = Loader(TensorDataset(torch.arange(length)) if in_memory else Noisy(length), size, *flags)
    whole = Feed(loader, 5, steps=steps)
    assert len(run(whole)) == whole.length
    assert run(Feed(loader, 5, steps=steps, start=start)) == run(whole)[start:]


@pytest.mark.parametrize("size", [1000, 9000])
def test_seeking_equals_skipping_in_a_dataset_of_many_chunks(size):
    loader = Loader((torch.arange(30_011),), size, shuffle=True)
    whole = ids(Feed(loader, 5))
    assert sorted(whole) == list(range(30_011))
    assert ids(Feed(loader, 5, start=3)) == whole[3 * size :]


@pytest.mark.parametrize("world_size", [2, 3, 5])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "dataset", [Noisy(9), Subset(Subset(Noisy(20), range(12)), range(9)), (torch.arange(9), torch.rand(9))]
)
def test_the_slices_of_all_ranks_join_to_the_batch_of_one_process(dataset, training, world_size):
    loader = Loader(dataset, 4, shuffle=True)
    feeds = [Feed(loader, 5, rank=r, world_size=world_size, training=training) for r in range(world_size)]
    alone = Feed(loader, 5)
    assert all(feed.signature == alone.signature and not feed.uneven for feed in feeds)
    for (whole, total, _), *parts in zip(run(alone), *map(run, feeds), strict=True):
        for column in range(2):
            assert [x for batch, size, _ in parts if size for x in batch[column]] == whole[column]
        sizes = [size for _, size, _ in parts]
        assert sum(sizes) == total and max(sizes) - min(sizes) <= 1
        for batch, size, reported in parts:
            assert reported == total
            if not size:
                assert batch == ([column[:1] for column in whole] if training else None)


def test_evaluation_keeps_the_short_batch_and_prediction_keeps_the_order():
    loader = Loader(Noisy(7), 8, shuffle=True, drop_last=True)
    assert ids(Feed(loader, 5, training=False, ordered=True)) == list(range(7))
    with pytest.raises(UsageError, match=r"drops all 7 samples.*takes 8"):
        Feed(loader, 5)


class OwnGenerators:
    def __init__(self):
        self.numpy = np.random.default_rng()
        self.transforms = [{"legacy": np.random.RandomState()}, random.Random(), torch.Generator()]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        legacy, python, generator = self.transforms
        own = [self.numpy.random(), legacy["legacy"].rand(), python.random()]
        own.append(torch.rand((), generator=generator, dtype=torch.float64).item())
        return np.array([np.random.rand(), *own])


def test_no_draw_repeats_across_ranks_workers_or_epochs_even_from_a_generator_on_the_dataset():
    def draws(workers):
        loader = Loader(OwnGenerators(), 4, num_workers=workers)
        feeds = [Feed(loader, 5, steps=4, rank=rank, world_size=2) for rank in range(2)]
        return [x for feed in feeds for batch, _, _ in feed for x in batch.flatten().tolist()]

    first = draws(2)
    assert len(set(first)) == len(first) == 2 * 8 * 5
    assert draws(0) == first


def test_a_generator_that_the_dataset_shares_with_the_training_loop_is_left_as_it_was():
    dataset = OwnGenerators()
    before = dataset.numpy.bit_generator.state
    run(Feed(Loader(dataset, 4), 5))
    assert dataset.numpy.bit_generator.state == before


def test_seeding_each_batch_repeats_no_draw_and_resumes_with_any_workers():
    def draws(workers, start=0, rank=0):
        loader = Loader(OwnGenerators(), 4, num_workers=workers, seed_each="batch")
        feed = Feed(loader, 5, start=start, steps=4, rank=rank, world_size=2)
        return [x for batch, _, _ in feed for x in batch.flatten().tolist()]

    before = np.random.get_state()[1].copy()
    first = draws(0)
    assert (np.random.get_state()[1] == before).all()
    assert len({*first, *draws(0, rank=1)}) == 2 * len(first) == 2 * 8 * 5
    assert draws(2, start=3) == first[3 * 2 * 5 :]


def test_a_position_does_not_carry_over_to_another_way_of_seeding():
    signatures = [Feed(Loader(Noisy(4), 2, seed_each=each), 5).signature for each in ("sample", "batch")]
    assert signatures[0] != signatures[1]
    with pytest.raises(UsageError, match="'sample' or 'batch'"):
        Loader(Noisy(4), seed_each="epoch")


class ReadsBatches(Noisy):
    def __getitems__(self, indices):
        return [(-index, noise()) for index in indices]


def test_a_dataset_that_reads_whole_batches_is_asked_for_them_and_resumes():
    loader = Loader(Subset(ReadsBatches(9), range(1, 9)), 3)
    assert ids(Feed(loader, 5)) == list(range(-1, -9, -1))
    assert run(Feed(loader, 5, start=1)) == run(Feed(loader, 5))[1:] != run(Feed(loader, 6))[1:]


def test_ready_made_batches_are_sliced_among_ranks_or_counted_once():
    ready = [{"x": torch.arange(3), "name": ["a", "b", "c"]}, {"x": torch.arange(2), "edges": torch.ones(5)}]
    loader = Loader(ready, None)
    first, second = (run(Feed(loader, 5, rank=rank, world_size=2, training=False)) for rank in range(2))
    assert first == [[{"x": [0, 1], "name": ["a", "b"]}, 2, 3], [plain(ready[1]), 2, 2]]
    assert second == [[{"x": [2], "name": ["c"]}, 1, 3], [None, 0, 2]]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stray_stop_iteration_does_not_end_the_pass_quietly(workers):
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        run(Feed(Loader(range(4), 2, num_workers=workers, collate_fn=lambda _: next(iter(()))), 5))
