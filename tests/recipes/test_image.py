import re
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support.processes import read_until, run_to_end, started
from support.runs import logged

import steadyloop as sl
from steadyloop.cli import main
from steadyloop.recipes import image

COMMAND = [sys.executable, "-m", "steadyloop", "train", "image"]
FASHION = Path("/usr/share/datasets/fashion-mnist")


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


def test_the_plain_command_reaches_97_percent_on_held_out_digits(tmp_path):
    output = run_to_end(COMMAND, cwd=tmp_path)
    run = sl.read_run(tmp_path / "runs/image")
    assert run.status == "finished"
    assert sum("val/acc" in row for row in run.history) == image.Config().epochs
    (accuracy,) = (row["test/acc"] for row in run.history if "test/acc" in row)
    assert accuracy >= 0.97
    assert f"test/acc {accuracy:.2%}" in output

    model = image.VisionTransformer(image.Config()).eval()
    model.load_state_dict(run.load()["ema"])
    images, labels = image.load_digits()[2].tensors
    assert abs((model(images).argmax(1) == labels).double().mean().item() - accuracy) < 1.5 / len(labels)


@pytest.mark.slow
@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_plain_command_reaches_85_percent_on_fashion_mnist(folder):
    assert main(["train", "image", "--folder", str(folder), "--data", str(FASHION)]) == 0
    assert logged(folder, "test/acc")[0] >= 0.85


def test_the_distillation_token_learns_the_teachers_answers_and_not_the_labels(folder, monkeypatch):
    def teacher_that_says_three(shape, classes):
        teacher = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, classes))
        teacher[1].bias.data[3] = 1000
        return teacher

    monkeypatch.setattr(image, "convolutional_teacher", teacher_that_says_three)
    cfg = image.Config(epochs=8, warmup=5, lr=0.01, width=32, depth=1, distill=True, teacher_epochs=1, augment=0)
    image.train(cfg, folder)
    model = image.VisionTransformer(cfg).eval()
    sl.load(folder, ema=model)
    images, labels = image.load_digits()[1].tensors
    own, distilled = model(images, each_head=True).argmax(dim=2)
    assert (distilled == 3).all()
    assert (own == labels).float().mean() > 0.7


def test_teacher_and_student_learn_colour_images_of_an_odd_size(tmp_path, folder):
    labels = np.arange(150) % 3
    images = np.random.default_rng(0).integers(0, 128, (150, 13, 22, 3), dtype=np.uint8)
    images[np.arange(150), :, :, labels] += 100
    np.savez(tmp_path / "colours.npz", images=images, labels=labels)
    flags = ["--epochs", "8", "--warmup", "2", "--width", "16", "--batch-size", "16", "--epoch-steps", "4"]
    flags += ["--distill", "--teacher-epochs", "4", "--data", str(tmp_path / "colours.npz")]
    assert main(["train", "image", "--folder", str(folder), *flags]) == 0
    assert len(logged(folder, "loss")) == 8 * 4
    assert logged(folder, "teacher/val/acc")[-1] > 0.9 and logged(folder, "test/acc")[0] > 0.9


def has_saved_after_the_first_epoch(folder):
    return any(saved.meta["place"]["epoch"] for saved in sl.read_run(folder).checkpoints)


def test_a_killed_command_ends_like_an_unbroken_one(tmp_path):
    flags = ["--epochs", "8", "--width", "16", "--depth", "1", "--dropout", "0.1", "--folder"]
    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"
    with started([*COMMAND, *flags, str(killed)]) as process:
        try:
            assert read_until(process, "val/acc")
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

    resumed = run_to_end([*COMMAND, *flags, str(killed)])
    evaluated = re.findall(r"^epoch (\d+)  step \d+ \| val/acc", resumed, re.MULTILINE)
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
