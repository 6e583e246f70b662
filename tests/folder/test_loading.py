import argparse
import threading

import pytest
import safetensors.torch
import torch
from support.runs import assert_identical, killed, quiet_run, small_model, train
from torch import nn

import steadyloop as sl
from steadyloop.errors import CheckpointError, FolderError


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))  # a real child with a wrapper's name


def compiled(model):
    return torch.compile(model, backend="eager")


def child_compiled(model):
    model.module = compiled(model.module)
    return model


WRAPPERS = [
    lambda model: model,
    nn.DataParallel,
    compiled,
    lambda model: compiled(nn.DataParallel(model)),
    child_compiled,
]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_wrappers_never_show_in_saved_names_and_every_pairing_loads(folder, tmp_path, wrap):
    plain = Net()
    expected = dict(plain.state_dict())
    with quiet_run(folder) as run:
        run.track(model=(wrapped := wrap(plain)))
    torch.save(wrapped.state_dict(), tmp_path / "theirs.pt")
    assert_identical(dict(sl.read_run(folder).load()["model"]), expected)
    for source in (folder, tmp_path / "theirs.pt"):
        for other in WRAPPERS:
            target = Net()
            tensors = dict(target.state_dict())
            sl.load(source, model=other(target))
            assert_identical(tensors, expected)


def test_unwrap_stops_at_a_real_child_named_module():
    model = Net()
    assert sl.unwrap(compiled(nn.DataParallel(model))) is model


def test_weights_load_from_a_run_a_checkpoint_and_the_files_of_other_tools(folder, tmp_path):
    trained, _ = train(folder)
    state, checkpoint = trained.state_dict(), sl.read_run(folder).checkpoints[-1].path
    torch.save({"model": state, "args": argparse.Namespace(lr=1)}, tmp_path / "nested.pth")
    for source in (folder, checkpoint, checkpoint / "model.safetensors", tmp_path / "nested.pth"):
        sl.load(source, model=(model := small_model()))
        assert_identical(model.state_dict(), state)
    assert_identical(safetensors.torch.load_file(checkpoint / "model.safetensors")["0.bias"], state["0.bias"])


def test_a_true_mismatch_raises_and_changes_nothing(folder):
    train(folder)
    model = small_model()
    model[3] = nn.Linear(8, 5)
    before = model[0].weight.clone()
    with pytest.raises(CheckpointError, match=r"3.weight \(saved \(3, 8\), now \(5, 8\)\).*strict=False"):
        sl.load(folder, model=model)
    assert torch.equal(model[0].weight, before)


def test_a_lenient_load_takes_what_fits_lists_the_rest_and_never_takes_nothing(folder):
    trained, _ = train(folder)
    model = small_model()
    model[3] = nn.Linear(8, 5)
    with pytest.warns(UserWarning, match=r"3\.weight"):
        sl.load(folder, strict=False, model=model)
    assert torch.equal(model[0].weight, trained[0].weight)
    with pytest.raises(CheckpointError, match="none of it fits"):
        sl.load(folder, strict=False, model=Net())


@pytest.mark.parametrize(
    ("which", "name", "match"),
    [
        ("best", "model", "maximize="),
        (3, "model", r"Choose from \[14, 15\]"),
        ("last", "net", r"\['model', 'opt'\]"),
    ],
)
def test_asking_for_what_is_not_there_lists_what_is(folder, which, name, match):
    train(folder)
    with pytest.raises(CheckpointError, match=match):
        sl.load(folder, which, **{name: small_model()})


def test_the_last_whole_checkpoint_is_loaded_with_a_warning_when_the_newest_is_damaged(folder):
    killed(train, folder, 9)
    (sl.read_run(folder).checkpoints[-1].path / "model.safetensors").write_bytes(b"")
    with pytest.warns(UserWarning, match="damaged"):
        assert_identical(sl.read_run(folder).load(), sl.read_run(folder).load(6))


def test_a_folder_that_is_no_run_is_named(tmp_path):
    with pytest.raises(FolderError, match="not a run folder"):
        sl.read_run(tmp_path)


def test_reading_a_live_run_always_gives_a_whole_checkpoint(folder):
    saved, done = threading.Event(), threading.Event()

    def write():
        with quiet_run(folder, save_every=1, keep=1) as run:
            pair = torch.zeros(2)
            run.track(first=pair[:1], second=pair[1:])
            for step in run.steps():
                run.log(x=pair.add_(1)[0])
                if step == 2:
                    saved.set()
                if done.is_set():
                    break

    writer = threading.Thread(target=write)
    writer.start()
    try:
        assert saved.wait(60)
        for _ in range(40):
            view = sl.read_run(folder)
            state = view.load()
            assert (view.status, state["first"]) == ("running", state["second"])
            assert [row["x"] for row in view.history] == list(range(1, len(view.history) + 1))
    finally:
        done.set()
        writer.join()
