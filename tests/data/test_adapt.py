import gc
import itertools
import random
import weakref

import pytest
import torch
from support.data_sources import Noisy, ids, plain, run
from torch.utils import data
from torch.utils.data import DataLoader

from steadyloop.data.adapt import as_loader
from steadyloop.data.feed import Feed
from steadyloop.data.loader import Loader
from steadyloop.errors import UsageError
from steadyloop.randomness import get_state


class Buckets:
    """A batch sampler whose number of batches depends on the epoch."""

    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 3 + self.epoch % 2

    def __iter__(self):
        for _ in range(len(self)):
            yield random.sample(range(10), random.randint(1, 4))


class Endless:
    def __iter__(self):
        while True:
            yield from torch.randperm(10).tolist()


def test_a_dataloader_becomes_the_loader_with_the_same_settings():
    rebuilt = as_loader(DataLoader(Noisy(10), 3, shuffle=True, drop_last=True))
    native = Loader(Noisy(10), 3, shuffle=True, drop_last=True)
    assert run(Feed(rebuilt, 5)) == run(Feed(native, 5))
    assert as_loader(native) is native and rebuilt.samples == 10


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4},
        {"batch_size": None},
        {"batch_size": 2, "sampler": [7, -1, 3], "drop_last": True},
        {"batch_sampler": [[1, 2], [5]]},
        {"batch_size": None, "sampler": data.BatchSampler(range(10), 4, False)},
        {"batch_size": 3, "sampler": data.SequentialSampler(range(4))},
        {"batch_size": 3, "collate_fn": len},
    ],
)
def test_without_randomness_the_batches_are_those_of_torch(options):
    source = DataLoader(data.TensorDataset(torch.arange(10), torch.rand(10, 2)), **options)
    assert plain(list(as_loader(source))) == plain(list(source))
    assert len(as_loader(source)) == len(source)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"batch_size": 3, "sampler": data.WeightedRandomSampler(range(1, 11), 8)},
        lambda: {"batch_size": 3, "sampler": data.SubsetRandomSampler(range(8), torch.Generator())},
        lambda: {"batch_size": 3, "sampler": data.RandomSampler(range(10), True, 7, torch.Generator())},
        lambda: {"batch_size": 3, "sampler": Endless()},
        lambda: {"batch_sampler": Buckets()},
    ],
)
def test_any_sampler_resumes_exactly_in_a_later_pass(options):
    used = as_loader(DataLoader(Noisy(10), **options()))
    other = ids(Feed(used, 4, steps=12))
    before = plain(get_state())
    whole = Feed(used, 5, steps=12)
    batches = run(whole)
    assert plain(get_state()) == before and ids(whole) != other
    torch.rand(1)
    dataset = Noisy(10)
    resumed = Feed(as_loader(DataLoader(dataset, **options())), 5, steps=12, start=8)
    assert run(resumed) == batches[8:] and resumed.signature == whole.signature
    assert len(dataset.reads) == sum(size for _, size, _ in batches[8:])


def test_a_long_sampler_keeps_drawing_new_indices():
    sampler = data.RandomSampler(range(10**6), True, 20_000, torch.Generator())
    drawn = ids(Feed(Loader((torch.arange(10**6),), 1000, sampler=sampler), 5))
    assert len(drawn) == 20_000 and len(set(drawn)) > 19_500


def test_a_sampler_is_told_the_epoch():
    sampler = Buckets()
    feed = Feed(Loader(Noisy(10), batch_sampler=sampler), 5, epoch=7)
    assert len(run(feed)) == feed.length == 4 and sampler.epoch == 7


def test_a_distributed_sampler_keeps_its_batch_size_per_process_and_loses_its_padding():
    def feed(rank):
        sampler = data.DistributedSampler(range(13), num_replicas=3, rank=rank)
        loader = as_loader(DataLoader(Noisy(13), 2, sampler=sampler))
        return run(Feed(loader, 5, rank=rank, world_size=3, training=False))

    ranks = [feed(rank) for rank in range(3)]
    assert [[size for _, size, _ in items] for items in ranks] == [[2, 2, 1], [2, 2, 0], [2, 2, 0]]
    seen = [i for batch, size, _ in itertools.chain(*ranks) if size for i in batch[0]]
    assert sorted(seen) == list(range(13))


def test_a_sampler_that_splits_by_rank_is_not_split_again():
    class Mine(data.DistributedSampler):
        pass

    loaders = [Loader(Noisy(8), 2, sampler=Mine(range(8), 2, rank)) for rank in range(2)]
    feeds = [Feed(loader, 5, rank=rank, world_size=2) for rank, loader in enumerate(loaders)]
    assert feeds[0].uneven and sorted(ids(feeds[0]) + ids(feeds[1])) == list(range(8))
    assert run(feeds[0])[0][0][1] != run(feeds[1])[0][0][1]


def test_a_subclass_works_unless_it_iterates_in_its_own_way():
    class Summing(DataLoader):
        def __init__(self, dataset):
            super().__init__(dataset, 2, collate_fn=sum)

    class Prefetching(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    assert list(as_loader(Summing(range(4)))) == [1, 5]
    with pytest.raises(UsageError, match="Prefetching overrides __iter__"):
        as_loader(Prefetching(range(4)))


def test_the_rebuilt_loader_follows_its_dataloader_and_goes_with_it():
    source = DataLoader(range(4), 2)
    assert as_loader(source) is as_loader(source)
    source.collate_fn = sum
    assert list(as_loader(source)) == [1, 5]
    rebuilt = weakref.ref(as_loader(source))
    del source
    gc.collect()
    assert rebuilt() is None


def test_ready_batches_come_as_they_are_and_other_iterables_are_refused():
    batches = [(torch.ones(3), "a"), (torch.ones(2), "b")]
    assert list(Feed(as_loader(batches), 5)) == [(batches[0], 3, 3), (batches[1], 2, 2)]
    assert list(as_loader(range(3))) == [0, 1, 2]
    with pytest.raises(UsageError, match="enumerate outside"):
        as_loader(enumerate(batches))
