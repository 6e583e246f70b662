import re
import signal
import subprocess
import sys
import time

import pytest
import torch

import steadyloop as sl
from steadyloop.cli import main
from steadyloop.recipes import image

COMMAND = [sys.executable, "-m", "steadyloop", "train", "image"]


@pytest.fixture(autouse=True)
def restore_thread_count():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def run_command(*flags, cwd=None):
    done = subprocess.run([*COMMAND, *flags], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def comparable(history):
    return [{k: v for k, v in row.items() if k != "time" and not k.startswith("perf/")} for row in history]


def test_the_split_is_stratified_disjoint_and_the_same_for_every_seed():
    torch.manual_seed(0)
    parts = image.load_digits()
    torch.manual_seed(1)
    torch.testing.assert_close([p.tensors for p in parts], [p.tensors for p in image.load_digits()])
    assert len(torch.cat([part.tensors[0] for part in parts]).unique(dim=0)) == sum(map(len, parts)) == 1797
    counts = torch.stack([part.tensors[1].bincount() for part in parts])
    assert (counts - torch.tensor([[0.6], [0.2], [0.2]]) * counts.sum(0)).abs().max() < 2


def test_the_plain_command_reaches_95_percent_on_held_out_digits(tmp_path):
    done = run_command(cwd=tmp_path)
    run = sl.read_run(tmp_path / "runs/image")
    assert run.status == "finished"
    assert sum("val/acc" in row for row in run.history) == image.Config().epochs
    (accuracy,) = (row["test/acc"] for row in run.history if "test/acc" in row)
    assert accuracy >= 0.95
    assert f"test/acc {accuracy:.2%}" in done.stdout

    model = image.VisionTransformer(image.Config()).eval()
    model.load_state_dict(run.load()["model"])
    images, labels = image.load_digits()[2].tensors
    assert abs((model(images).argmax(1) == labels).double().mean().item() - accuracy) < 1.5 / len(labels)


def has_saved_after_the_first_epoch(folder):
    return any(saved.meta["place"]["epoch"] for saved in sl.read_run(folder).checkpoints)


def test_a_killed_command_ends_like_an_unbroken_one(tmp_path):
    flags = ["--epochs", "8", "--width", "16", "--depth", "1", "--dropout", "0.1", "--folder"]
    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"
    with subprocess.Popen([*COMMAND, *flags, str(killed)], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("val/acc" in line for line in process.stderr)
            # Held up, even a fast machine comes due for a checkpoint before the run is over.
            process.send_signal(signal.SIGSTOP)
            time.sleep(2.1)
            process.send_signal(signal.SIGCONT)
            # A slow machine may have saved within the first epoch already.
            while process.poll() is None and not has_saved_after_the_first_epoch(killed):
                time.sleep(0.01)
        finally:
            process.kill()
    assert sl.read_run(killed).status == "crashed"
    assert sl.read_run(killed).checkpoints

    resumed = run_command(*flags, str(killed))
    evaluated = re.findall(r"^epoch (\d+)  step \d+ \| val/acc", resumed.stderr, re.MULTILINE)
    assert "1" not in evaluated and evaluated[-1] == "8"
    assert main(["train", "image", *flags, str(unbroken)]) == 0
    ours, reference = sl.read_run(killed), sl.read_run(unbroken)
    assert comparable(ours.history) == comparable(reference.history)
    torch.testing.assert_close(ours.load()["model"], reference.load()["model"], rtol=0, atol=0)


def test_only_the_epochs_may_change_unless_the_run_starts_fresh(tmp_path, capsys):
    folder = tmp_path / "run"
    command = ["train", "image", "--width", "8", "--depth", "1", "--folder", str(folder), "--epochs"]
    assert main([*command, "1"]) == main([*command, "2"]) == 0
    assert sum("val/acc" in row for row in sl.read_run(folder).history) == 2

    capsys.readouterr()
    assert main([*command, "2", "--lr", "0.01"]) == 1
    message = capsys.readouterr().err
    assert "lr: 0.003 -> 0.01" in message and "--fresh" in message and "Traceback" not in message

    assert main([*command, "1", "--lr", "0.01", "--fresh"]) == 0
    assert sl.read_run(folder).config["lr"] == 0.01
