import copy
import dataclasses
import statistics

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.runs import logged
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import steadyloop as sl
from steadyloop.recipes import noisy_labels
from steadyloop.recipes.noisy_labels import Config, Student, Teacher, loss_after_step, read_data


def save_images(path, count=30, shape=(6, 10, 3), classes=3):
    np.savez(path, images=np.random.default_rng(count).random((count, *shape)), labels=np.arange(count) % classes)
    return path


def test_the_meta_gradient_matches_finite_differences_through_a_real_sgd_step():
    torch.manual_seed(0)
    student, teacher = Student(torch.Size([1, 4, 4]), 3, 2).double(), Teacher(3).double()
    torch.nn.init.normal_(teacher.out.weight, std=0.3)
    (images, clean_images), (labels, clean_labels) = torch.rand(2, 6, 1, 4, 4).double(), torch.randint(3, (2, 6))
    logits, before = student(images).detach(), copy.deepcopy(student.state_dict())

    loss = loss_after_step(student, 0.1, images, teacher(logits, labels), clean_images, clean_labels)
    loss.backward()
    gradient = parameters_to_vector(weight.grad for weight in teacher.parameters())
    assert all(weight.grad is None for weight in student.parameters())
    torch.testing.assert_close(student.state_dict(), before, rtol=0, atol=0)

    def reference(weights):
        vector_to_parameters(weights, teacher.parameters())
        pupil = copy.deepcopy(student)
        F.cross_entropy(pupil(images), teacher(logits, labels).detach()).backward()
        torch.optim.SGD(pupil.parameters(), lr=0.1).step()
        return F.cross_entropy(pupil(clean_images), clean_labels).item()

    weights = parameters_to_vector(teacher.parameters()).detach()
    assert loss.item() == pytest.approx(reference(weights))
    for direction in torch.randn(8, len(weights)).double():
        slope = (reference(weights + 1e-6 * direction) - reference(weights - 1e-6 * direction)) / 2e-6
        assert abs(slope) > 1e-4
        assert (gradient @ direction).item() == pytest.approx(slope, rel=1e-5)


def test_half_of_the_training_labels_are_wrong_and_the_clean_set_is_right_and_apart():
    noisy, clean = read_data(Config())
    truth = {image.numpy().tobytes(): label for image, label in sl.datasets.read_images().train}
    images, given, original = noisy.tensors
    assert torch.equal(original, torch.stack([truth.pop(image.numpy().tobytes()) for image in images]))
    assert all(truth.pop(image.numpy().tobytes()) == label for image, label in clean.train)
    assert not truth
    assert (given != original).sum() == 540  # of 1,079
    assert ((given - original) % 10).bincount()[1:].min() > 35
    assert set(clean.train.tensors[1].bincount(minlength=10).tolist()) <= {5, 6}


def test_the_noise_follows_the_seed_alone_and_none_is_added_at_zero(tmp_path):
    cfg = Config(data=save_images(tmp_path / "data.npz"))
    first = read_data(cfg)[0].tensors
    torch.rand(1)
    torch.testing.assert_close(read_data(dataclasses.replace(cfg, method="plain"))[0].tensors, first)
    assert not torch.equal(read_data(dataclasses.replace(cfg, seed=1))[0].tensors[1], first[1])
    assert torch.equal(*read_data(dataclasses.replace(cfg, noise=0))[0].tensors[1:])


def test_checked_images_supply_the_clean_validation_and_test_sets(tmp_path):
    cfg = Config(data=save_images(tmp_path / "data.npz"), clean_data=save_images(tmp_path / "checked.npz", 15))
    noisy, clean = read_data(cfg)
    expected = sl.datasets.read_images(cfg.clean_data)
    for part in ("train", "valid", "test"):
        torch.testing.assert_close(getattr(clean, part).tensors, getattr(expected, part).tensors)
    assert len(noisy) == 18


@pytest.mark.parametrize(("other", "message"), [({"classes": 2}, "classes"), ({"shape": (8, 8, 3)}, "--size")])
def test_checked_images_of_another_kind_are_refused_before_anything_is_written(tmp_path, other, message):
    cfg = Config(data=save_images(tmp_path / "data.npz"), clean_data=save_images(tmp_path / "checked.npz", **other))
    with pytest.raises(sl.errors.DataError, match=message):
        noisy_labels.train(cfg, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("method", "seen"), [("meta", 18), ("plain", 18), ("clean", 3)])
def test_each_method_takes_as_many_steps_on_its_own_images(tmp_path, monkeypatch, method, seen):
    sizes, forward = set(), Student.forward

    def spy(self, images):
        if self.training:
            sizes.add(len(images))
        return forward(self, images)

    monkeypatch.setattr(Student, "forward", spy)
    noisy_labels.train(Config(data=save_images(tmp_path / "data.npz"), method=method, epochs=2), tmp_path / "run")
    assert max(sizes) == seen
    assert len(logged(tmp_path / "run", "loss")) == 2


def test_a_short_run_corrects_labels_unless_the_teacher_is_frozen(tmp_path):
    noisy_labels.train(Config(epochs=10), tmp_path / "taught")
    noisy_labels.train(Config(epochs=3, teacher_lr=0), tmp_path / "frozen")
    assert statistics.mean(logged(tmp_path / "taught", "teacher/acc")[-16:]) > 0.8
    assert logged(tmp_path / "taught", "test/acc")[0] > 0.85
    assert set(logged(tmp_path / "frozen", "teacher/kept")) == {1}
    assert statistics.mean(logged(tmp_path / "frozen", "teacher/acc")) == pytest.approx(1 - 540 / 1029, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_defaults_beat_plain_training_by_ten_points_and_the_clean_set_alone(tmp_path, seed):
    accuracy = {}
    for method in ("meta", "plain", "clean"):
        noisy_labels.train(Config(method=method, seed=seed), tmp_path / method)
        (accuracy[method],) = logged(tmp_path / method, "test/acc")
    assert accuracy["meta"] >= accuracy["plain"] + 0.1
    assert accuracy["meta"] > accuracy["clean"]
