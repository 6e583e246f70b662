import json
from itertools import islice

import pytest
from support.data_sources import StatefulStream, Stream, ids, plain, run
from torch.utils.data import DataLoader, IterableDataset

from steadyloop.data.adapt import as_loader
from steadyloop.data.feed import Feed
from steadyloop.data.loader import Loader
from steadyloop.errors import ResumeError, UsageError
from steadyloop.randomness import get_state


def run_with_states(feed, start=0):
    """The batches, and the state after each count of them, asked for when one more has been taken."""
    batches, states = [], []
    for item in feed:
        states.append(feed.state(start + len(batches)))
        batches.append(plain(item))
    return batches, json.loads(json.dumps([*states, feed.state(start + len(batches))]))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_stream_gives_the_batches_that_torch_gives(workers, drop_last):
    expected = [b[0].tolist() for b in DataLoader(Stream(14), 3, num_workers=workers, drop_last=drop_last)]
    before = plain(get_state())
    items = run(Feed(Loader(Stream(14), 3, drop_last=drop_last, num_workers=workers), 5))
    assert [(batch[0], size, total) for batch, size, total in items] == [(b, len(b), len(b)) for b in expected]
    assert plain(get_state()) == before
    draws = [x for batch, _, _ in items for row in batch[1] for x in row]
    assert len(set(draws)) == len(draws)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Stream, StatefulStream])
def test_a_stream_resumes_exactly_from_every_position(kind, workers):
    loader = Loader(kind(14), 3, num_workers=workers, persistent_workers=True)
    whole, states = run_with_states(Feed(loader, 5, steps=9))
    assert len(whole) == 9 and whole[-1][0][0][0] >= 1000
    for start, state in enumerate(states):
        feed = Feed(loader, 5, steps=9, start=start, state=state)
        assert feed.state(start) == state
        assert run_with_states(feed, start) == (whole[start:], states[start:])
        assert (feed.notice is not None) == (kind is Stream and start > 0)
    loader.close()


def test_a_stream_with_a_state_reads_nothing_twice():
    _, states = run_with_states(Feed(Loader(StatefulStream(14), 3), 5, epoch=2))
    stream = StatefulStream(14)
    assert ids(Feed(Loader(stream, 3), 5, epoch=2, start=4, state=states[4])) == [2012, 2013]
    assert stream.reads == 2


@pytest.mark.parametrize("length", [6, 7])
def test_a_stream_that_counts_its_own_passes_resumes_after_the_last_batch_of_one(length):
    class Counting(IterableDataset):
        passes = position = 0

        def __iter__(self):
            while self.position < length:
                self.position += 1
                yield 100 * self.passes + self.position
            self.passes, self.position = self.passes + 1, 0

        def state_dict(self):
            return {"passes": self.passes, "position": self.position}

        def load_state_dict(self, state):
            vars(self).update(state)

    whole, states = run_with_states(Feed(Loader(Counting(), 3), 5, steps=9))
    for start, state in enumerate(states):
        assert run(Feed(Loader(Counting(), 3), 5, steps=9, start=start, state=state)) == whole[start:]


def test_a_stream_without_a_saved_state_is_replayed():
    loader = Loader(StatefulStream(14), 3)
    feed = Feed(loader, 5, steps=9, start=6)
    assert run(feed) == run(Feed(loader, 5, steps=9))[6:] and "again up to batch 6" in feed.notice


def test_a_stream_refuses_another_worker_count_or_less_data():
    _, states = run_with_states(Feed(Loader(Stream(14), 3), 5))
    with pytest.raises(ResumeError, match=r"num_workers=0.*num_workers=3: each worker reads its own part"):
        Feed(Loader(Stream(14), 3, num_workers=3), 5, start=2, state=states[2])
    with pytest.raises(ResumeError, match="ended after 1 batches, but 4"):
        run(Feed(Loader(Stream(3), 3), 5, start=4, state=states[4]))


def test_a_cycle_over_a_stream_resumes():
    cycle = Loader(StatefulStream(7), 3).cycle()
    list(islice(cycle, 4))
    resumed = Loader(StatefulStream(7), 3).cycle()
    resumed.load_state_dict(cycle.state_dict())
    assert plain(list(islice(resumed, 4))) == plain(list(islice(cycle, 4)))


def test_ranks_slice_a_stream_that_does_not_split_itself():
    loader = Loader(Stream(9), 4)
    left, right = (run(Feed(loader, 5, rank=rank, world_size=2)) for rank in range(2))
    assert [item[1:] for item in right] == [[2, 4], [2, 4], [0, 1]]
    for whole, a, b in zip(run(Feed(loader, 5)), left, right, strict=True):
        assert a[0][1] + b[0][1][: b[1]] == whole[0][1]


def test_ranks_batch_their_own_items_of_a_stream_that_splits_itself():
    def sizes(loader):
        feed = Feed(loader, 5, rank=1, world_size=2)
        assert feed.uneven and feed.length is None
        return [(size, total) for _, size, total in feed]

    assert sizes(Loader(Stream(5), 4, sharded=True)) == [(2, 2), (2, 2), (1, 1)]
    assert sizes(as_loader(DataLoader(Stream(5), 4))) == [(4, 4), (1, 1)]
    assert sizes(Loader(Stream(0), 4, sharded=True)) == []
    with pytest.raises(UsageError, match="cannot be shared by 2 ranks"):
        sizes(Loader(Stream(5), 1, sharded=True))


@pytest.fixture
def hugging_face(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    datasets = pytest.importorskip("datasets")
    files = [tmp_path / f"{part}.jsonl" for part in range(4)]
    for part, file in enumerate(files):
        file.write_text("".join(f'{{"id": {10 * part + i}}}\n' for i in range(4 + part)))
    return lambda: datasets.IterableDataset.from_json(list(map(str, files)), cache_dir=str(tmp_path / "cache"))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_hugging_face_stream_resumes_exactly(hugging_face, shuffled, workers):
    def loader():
        stream = hugging_face().map(lambda row: {"twice": 2 * row["id"]})
        stream = stream.shuffle(seed=0, buffer_size=5) if shuffled else stream
        return Loader(stream, 3, num_workers=workers, persistent_workers=True)

    whole, states = run_with_states(Feed(loader(), 5, steps=12))
    for start in (1, 5, 10):
        resumed = loader()
        feed = Feed(resumed, 5, steps=12, start=start, state=states[start])
        assert run(feed) == whole[start:]
        assert ("shuffle buffer" in feed.notice) if shuffled else feed.notice is None
        assert run(Feed(resumed, 5, steps=12)) == whole


def test_a_hugging_face_stream_split_by_node_is_not_split_again(hugging_face):
    from datasets.distributed import split_dataset_by_node

    loaders = [Loader(split_dataset_by_node(hugging_face(), rank, 2), 4) for rank in range(2)]
    feeds = [Feed(loader, 5, rank=rank, world_size=2) for rank, loader in enumerate(loaders)]
    seen = [i for feed in feeds for batch, _, _ in feed for i in batch["id"].tolist()]
    assert feeds[0].uneven and sorted(seen) == [row["id"] for row in hugging_face()]
