"""A snapshot holds one moment's state, in buffers that are reused only once released."""

import os
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from support.runs import quiet_run
from support.stored import assert_same, round_trip, save

import steadyloop as sl
from steadyloop.checkpoint import buffers, store, tensorfile
from steadyloop.checkpoint import snapshot as snapshots
from steadyloop.checkpoint.blocks import is_finite
from steadyloop.checkpoint.reading import Checkpoint
from steadyloop.checkpoint.snapshot import Snapshotter
from steadyloop.errors import UsageError


def test_training_may_go_on_after_a_snapshot(tmp_path):
    state = {"w": torch.zeros(2, 3).T, "a": np.zeros(2), "log": [0]}
    snapshot = Snapshotter().take({"state": state})
    state["w"] += 1
    state["a"] += 1
    state["log"].append(1)
    store.commit(tmp_path / "s", tmp_path / "c", store.write_parts(tmp_path / "s", snapshot), {})
    checkpoint = Checkpoint.open(tmp_path / "c")
    for value in (snapshot.value("state"), checkpoint.read("state")):
        assert_same(value, {"w": torch.zeros(2, 3).T, "a": np.zeros(2), "log": [0]})


def test_only_released_buffers_are_reused():
    taker = Snapshotter()
    first, second = (taker.take({"w": torch.full([9], number)}) for number in (1, 2))
    view = first.value("w")
    assert view.tolist() == [1] * 9
    first.release()
    third = taker.take({"w": torch.full([9], 3)})
    first.release()
    fourth = taker.take({"w": torch.full([9], 4)})
    assert third.value("w").data_ptr() == view.data_ptr()
    assert [snapshot.value("w")[0] for snapshot in (second, third, fourth)] == [2, 3, 4]
    with pytest.raises(UsageError, match="released"):
        first.value("w")


@pytest.mark.parametrize("action", [Snapshotter.clear, lambda taker: taker.take({"w": torch.ones(10)})])
def test_buffers_that_are_no_longer_needed_are_freed(action):
    taker = Snapshotter()
    snapshot = taker.take({"w": torch.ones(9)})
    storage = weakref.ref(snapshot.value("w").untyped_storage())
    snapshot.release()
    assert storage() is not None
    action(taker)
    assert storage() is None


@pytest.fixture
def allocated(monkeypatch):
    """For each large buffer, whether the training thread had to make it, and a weak reference to its memory."""
    made = []

    def allocate(shape):
        buffer = buffers.allocate(shape)
        if shape.nbytes >= buffers.LARGE_BYTES:
            made.append((threading.current_thread() is threading.main_thread(), weakref.ref(buffer.untyped_storage())))
        return buffer

    monkeypatch.setattr(snapshots, "allocate", allocate)
    return made


def wait_for_buffers():
    for thread in threading.enumerate():
        if thread.name == "steadyloop-buffers":
            thread.join()


@pytest.mark.parametrize(("save_every", "in_the_pause"), [(4, [False] * 3 + [True]), (None, [True] * 4)])
def test_a_runs_first_save_finds_buffers_for_the_weights_and_a_late_optimizer_state(
    tmp_path, allocated, save_every, in_the_pause
):
    model = torch.nn.Sequential(torch.nn.Linear(512, 512).requires_grad_(False), torch.nn.Linear(512, 512))
    optimizer = torch.optim.Adam(model.parameters())
    with quiet_run(tmp_path, save_every=save_every) as run:
        run.track(model=model, opt=optimizer)
        for index in run.steps(4):
            assert index or not allocated
            wait_for_buffers()
            model(torch.ones(512)).sum().backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
    assert [by_training for by_training, _ in allocated] == in_the_pause
    saved = sl.read_run(tmp_path).load()
    assert_same(saved["opt"]["state"], optimizer.state_dict()["state"])
    assert all(torch.equal(saved["model"][key], x) for key, x in model.state_dict().items())


def test_prepared_buffers_that_do_not_fit_are_dropped(allocated):
    taker, weight = Snapshotter(), torch.rand(8, 64, 32, 32).to(memory_format=torch.channels_last)
    taker.prepare([weight, torch.ones(1 << 20)])
    wait_for_buffers()
    state = [weight, weight.double().numpy().T]
    snapshot = taker.take({"w": state})
    assert_same(snapshot.value("w")[0], weight)
    assert np.array_equal(snapshot.value("w")[1], state[1])
    assert [(late, memory() is not None) for late, memory in allocated] == [(False, True), (False, False), (True, True)]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_neither_shares_nor_harms_a_snapshot():
    copy = Snapshotter().take({"w": np.ones(1 << 18)}).value("w")
    if not (child := os.fork()):
        os._exit(int(copy.any()))
    assert os.waitpid(child, 0)[1] == 0 and copy.all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_weights_are_finite_even_if_their_sum_is_not(dtype):
    weights = torch.full([3, 1000], torch.finfo(dtype).max, dtype=dtype).T
    assert is_finite(weights)
    for scale in (1, 0):
        for ruin in (torch.nan, torch.inf, -torch.inf):
            ruined = weights * scale
            ruined[-1, 1] = ruin
            assert not is_finite(ruined)


def test_a_snapshot_taken_in_inference_mode_leaves_usable_buffers():
    taker = Snapshotter()
    with torch.inference_mode():
        taker.take({"w": torch.ones(2), "e": torch.ones(1).expand(2), "a": np.ones(2)}).release()
    assert taker.take({"w": torch.zeros(2)}).value("w").tolist() == [0, 0]


def test_a_digest_follows_the_content_and_matches_the_checkpoint(tmp_path):
    def state(last=2.0, members=(0, 8)):
        return {"w": torch.tensor([1.0, last]), "set": set(members), "none": [torch.ones(0), torch.ones(0)]}

    def digest(value):
        return Snapshotter().take({"other name": value}).digest("other name")

    checkpoint = save(tmp_path / "c", {"a": state(), "b": 1})
    assert checkpoint.digest("a") == digest(state(members=(8, 0))) != digest(state(last=3.0))
    assert checkpoint.digest("b") == digest(1) != digest(1.0)


def test_large_non_contiguous_data_is_written_in_small_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorfile, "CHUNK_BYTES", 64)
    tensor = torch.arange(1200.0).reshape(2, 3, 8, 25).to(memory_format=torch.channels_last)
    value = [tensor, tensor.numpy().T, np.array(["long" * 9] * 2)]
    _, *pieces = Snapshotter().take({"p": value[:2]}).stream("p", ".safetensors")
    assert max(piece.nbytes for piece in pieces) <= 64
    assert_same(round_trip(value, tmp_path / "c"), value)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_state_goes_through_pinned_memory_and_back(tmp_path):
    weight = torch.randn(8, 3, 4, 4, device="cuda").to(memory_format=torch.channels_last)
    value = [weight, weight[:, 1], torch.complex(weight, weight).conj(), torch.tensor(1.0)]
    assert Snapshotter().take({"p": value}).value("p")[0].is_pinned()
    checkpoint = save(tmp_path / "c", {"p": value})
    assert_same(checkpoint.read("p", devices=True), value)
    assert_same(checkpoint.read("p")[0], weight.cpu())


def test_a_first_snapshot_in_inference_mode_can_finish_preparing_the_buffers():
    weights, taker = [torch.full((1 << 18,), float(index)) for index in range(100)], Snapshotter()
    taker.prepare(weights)
    with torch.inference_mode():
        snapshot = taker.take({"weights": weights})
    assert [x[0].item() for x in snapshot.value("weights")] == list(range(100))
