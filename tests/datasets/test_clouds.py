from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from steadyloop.datasets import clouds as reader
from steadyloop.datasets import read_point_clouds, shapes
from steadyloop.errors import DataError, UsageError

RADHAR = Path(__file__).parents[3] / "shared/data/radhar.npz"


def numbered(count, points=8, first=0):
    """Clouds whose x is the cloud's number and whose y is the point's."""
    clouds = np.zeros((count, points, 3), np.float32)
    clouds[:, :, 0], clouds[:, :, 1] = first + np.arange(count)[:, None], np.arange(points)
    return clouds


def numbers(part):
    return part.tensors[0][:, 0, 0].int().tolist()


def write(file, count=10, first=0, points=8):
    with h5py.File(file, "w") as root:
        root.create_dataset("data", data=numbered(count, points, first), compression="gzip")
        root["label"] = (np.arange(count, dtype=np.uint8) % 2)[:, None]
        root["normal"] = np.ones((count, points, 3), np.float32)


@pytest.fixture
def modelnet(tmp_path):
    """Laid out like the release, whose lists give paths that exist only in PointNet's own checkout."""
    for name, first in ("train0", 0), ("train1", 10), ("test0", 100):
        write(tmp_path / f"ply_data_{name}.h5", first=first)
    line = "data/modelnet40_ply_hdf5_2048/ply_data_{}.h5\n".format
    (tmp_path / "train_files.txt").write_text(line("train0") + line("train1"))
    (tmp_path / "test_files.txt").write_text(line("test0"))
    (tmp_path / "shape_names.txt").write_bytes(b"\xef\xbb\xbfairplane\r\nbathtub\r\n\r\n")
    (tmp_path / "ply_data_train_0_id2file.json").write_text("[]")
    return tmp_path


def test_the_generated_shapes_are_the_same_for_every_seed_and_leave_the_generators_alone():
    np.random.seed(1)
    first = read_point_clouds(points=16)
    assert np.random.random() == np.random.RandomState(1).random()
    torch.testing.assert_close(first.test.tensors, read_point_clouds(points=16).test.tensors, rtol=0, atol=0)
    assert first.train.tensors[1].bincount().tolist() == [60] * 6


@pytest.mark.parametrize(
    ("shape", "gap"),
    [
        ("sphere", lambda x, y, z: np.sqrt(x**2 + y**2 + z**2) - 1),
        ("cube", lambda x, y, z: np.abs([x, y, z]).max(0) - 1),
        ("cylinder", lambda x, y, z: np.maximum(np.hypot(x, y), abs(z)) - 1),
        ("cone", lambda x, y, z: np.maximum(2 * np.hypot(x, y) + z, -z) - 1),
        ("pyramid", lambda x, y, z: np.maximum(2 * np.abs([x, y]).max(0) + z, -z) - 1),
        ("torus", lambda x, y, z: np.hypot(np.hypot(x, y) - 0.7, z) - 0.3),
    ],
)
def test_generated_points_lie_on_their_solid_and_all_around_it(shape, gap):
    points = shapes.surface(shape, 2000, np.random.default_rng(0))
    assert np.abs(gap(*points.T)).max() < 1e-9
    assert np.abs(points[:, :2].mean(0)).max() < 0.05 and points[:, :2].max(0).min() > 0.9


@pytest.mark.parametrize(("x", "y"), [("{}_points", "{}_labels"), ("x_{}", "y_{}"), ("{}_data", "{}_label")])
def test_an_npz_keeps_its_test_set_and_its_units(tmp_path, x, y):
    arrays = {}
    for part, first in ("train", 0), ("test", 100):
        arrays |= {x.format(part): numbered(10, first=first).astype(np.float16), y.format(part): np.arange(10) % 2}
    np.savez(tmp_path / "a.npz", **arrays, classes=["jump", "walk"])
    data = read_point_clouds(tmp_path / "a.npz")
    torch.testing.assert_close(data.test.tensors, (torch.tensor(numbered(10, first=100)), torch.arange(10) % 2))
    assert sorted(numbers(data.train) + numbers(data.valid)) == list(range(10))
    assert data.classes == ("jump", "walk")


def test_validation_takes_blocks_of_neighbours_from_all_along_each_class(tmp_path):
    labels = np.repeat([0, 1], 200)
    np.savez(tmp_path / "a.npz", points=numbered(400), labels=labels, test_points=numbered(2), test_labels=[0, 1])
    valid = numbers(read_point_clouds(tmp_path / "a.npz").valid)
    assert valid == [row for start in (80, 180, 280, 380) for row in range(start, start + 20)]


def test_points_keeps_distinct_points_from_all_over_a_cloud_and_never_adds_any(tmp_path):
    np.savez(tmp_path / "a.npz", points=numbered(10, 1000), labels=np.arange(10) % 2)
    kept = read_point_clouds(tmp_path / "a.npz", points=50).train.tensors[0][0, :, 1]
    assert len(kept.unique()) == len(kept) == 50 and kept.min() < 200 and kept.max() > 800
    assert read_point_clouds(tmp_path / "a.npz", points=5000).train.tensors[0].shape[1] == 1000
    with pytest.raises(UsageError, match="points must be an integer of at least 1"):
        read_point_clouds(points=0)


@pytest.mark.parametrize(
    ("clouds", "message"),
    [
        (np.zeros((10, 3, 8)), "Swap the last two axes"),
        (np.zeros((10, 8, 6)), "Keep only x, y and z"),
        (np.zeros((10, 8, 2)), r"shape \(10, 8, 2\), not \(clouds, points, 3\)"),
        (np.zeros((10, 3)), r"not \(clouds, points, 3\)"),
        (np.where(numbered(10) == 9, np.nan, 0), "NaN or infinity, first in [a-z]+ 9"),
        (np.full((10, 8, 3), 1e300), "too large for float32"),
        (np.full((10, 8, 3), b"a"), "numbers"),
    ],
)
def test_clouds_that_cannot_be_trained_on_are_refused_in_both_formats(modelnet, clouds, message):
    np.savez(modelnet / "a.npz", points=clouds, labels=np.arange(10) % 2)
    with h5py.File(modelnet / "ply_data_train1.h5", "w") as root:
        root["data"], root["label"] = clouds, np.arange(10) % 2
    for path, name in (modelnet / "a.npz", "a.npz"), (modelnet, "ply_data_train1.h5"):
        with pytest.raises(DataError, match=message) as caught:
            read_point_clouds(path)
        assert name in str(caught.value)


@pytest.mark.parametrize("lists", [True, False])
def test_a_modelnet_folder_is_read_with_or_without_its_lists(modelnet, lists):
    if lists:
        write(modelnet / "ply_data_train_unlisted.h5", first=50)
    else:
        (modelnet / "train_files.txt").unlink()
        (modelnet / "test_files.txt").unlink()
        (modelnet / "._ply_data_train0.h5").write_text("left by macOS")
    data = read_point_clouds(modelnet)
    assert data.classes == ("airplane", "bathtub")
    assert sorted(numbers(data.train) + numbers(data.valid)) == list(range(20))
    assert data.train.tensors[1].tolist() == [number % 2 for number in numbers(data.train)]
    torch.testing.assert_close(data.test.tensors, (torch.tensor(numbered(10, first=100)), torch.arange(10) % 2))


def test_files_of_different_density_are_thinned_to_the_sparsest_with_a_notice(modelnet, capsys):
    write(modelnet / "ply_data_train1.h5", points=20)
    data = read_point_clouds(modelnet)
    assert data.train.tensors[0].shape[1:] == data.test.tensors[0].shape[1:] == (8, 3)
    assert "each keeps 8 points" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["external link", "soft link", "virtual", "external storage"])
def test_hdf5_data_that_lives_in_another_file_is_not_followed(modelnet, kind):
    other, shape = str(modelnet / "ply_data_test0.h5"), (10, 8, 3)
    with h5py.File(modelnet / "ply_data_train0.h5", "a") as root:
        del root["data"]
        if kind == "external link":
            root["data"] = h5py.ExternalLink(other, "data")
        elif kind == "soft link":
            root["outside"], root["data"] = h5py.ExternalLink(other, "/"), h5py.SoftLink("/outside/data")
        elif kind == "virtual":
            layout = h5py.VirtualLayout(shape, "f4")
            layout[:] = h5py.VirtualSource(other, "data", shape)
            root.create_virtual_dataset("data", layout)
        else:
            root.create_dataset("data", shape, "u1", external=[(other, 0, 240)])
    with pytest.raises(DataError, match=r"'data' in .*train0.h5 is a link, a group or stored in another file"):
        read_point_clouds(modelnet)


def test_a_small_hdf5_file_that_declares_terabytes_is_refused_unread(modelnet):
    with h5py.File(modelnet / "ply_data_train0.h5", "a") as root:
        del root["data"]
        root.create_dataset("data", (10**8, 2048, 3), "f4", chunks=(1, 2048, 3))
    with pytest.raises(DataError, match="at most 4 GiB"):
        read_point_clouds(modelnet, points=1)


def test_files_that_are_too_large_together_fit_with_fewer_points(modelnet, monkeypatch):
    monkeypatch.setattr(reader, "MOST_BYTES", 2000)
    with pytest.raises(DataError, match=r"The 30 clouds .* Lower points"):
        read_point_clouds(modelnet)
    assert read_point_clouds(modelnet, points=4).test.tensors[0].shape == (10, 4, 3)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("ply_data_test0.h5", b"<html>Not found</html>", "ply_data_test0.h5 cannot be read as HDF5"),
        ("test_files.txt", b"data/gone.h5\n", "names 'gone.h5'"),
        ("test_files.txt", b"data\\ply_data_train0.h5\n", "would be read twice"),
        ("test_files.txt", "a.h5".encode("utf-16"), "Save it as UTF-8"),
        ("shape_names.txt", b"airplane\n", "do not match its 1 classes"),
        pytest.param("shape_names.txt", b"a\n" * 2**20, "larger than 1 MiB", id="huge"),
    ],
)
def test_a_faulty_file_in_the_folder_is_explained(modelnet, name, content, message):
    (modelnet / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_point_clouds(modelnet)


@pytest.mark.parametrize(("labels", "message"), [(None, "has no 'label'"), (np.zeros((9, 1)), "for 10 clouds")])
def test_hdf5_labels_must_be_there_and_match_the_clouds(modelnet, labels, message):
    with h5py.File(modelnet / "ply_data_train0.h5", "a") as root:
        del root["label"]
        if labels is not None:
            root["label"] = labels
    with pytest.raises(DataError, match=message):
        read_point_clouds(modelnet)


def test_a_wrong_path_is_told_what_to_give(modelnet):
    (modelnet / "empty").mkdir()
    for name, message in ("gone", "does not exist"), ("empty", "no train_files"), ("ply_data_test0.h5", "the folder"):
        with pytest.raises(DataError, match=message):
            read_point_clouds(modelnet / name)


@pytest.mark.skipif(not RADHAR.exists(), reason="needs ../shared/data/radhar.npz")
def test_the_radar_clouds_keep_the_authors_test_set_with_its_outlier():
    data, stored = read_point_clouds(RADHAR), np.load(RADHAR)
    assert data.classes == ("boxing", "jack", "jump", "squats", "walk")
    assert (len(data.train), len(data.valid)) == (1045, 261)
    assert np.array_equal(data.test.tensors[0], stored["test_points"]) and data.test.tensors[0].max() > 50
    assert np.array_equal(data.test.tensors[1], stored["test_labels"])
