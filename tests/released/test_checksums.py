"""Checkpoints that have SHA-256 checksums are still held to them, also beside new ones."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
from support.stored import save

import steadyloop as sl
from steadyloop.errors import DamagedCheckpointError
from steadyloop.folder.mirror.download import Downloader
from steadyloop.folder.mirror.remote import Remote
from steadyloop.folder.mirror.upload import RotatedError, Uploader

FOLDERS = Path(__file__).parent


@pytest.fixture(params=["b201abd/one-rank", "format-2/own"])
def old(request, folder):
    saved = sl.read_run(shutil.copytree(FOLDERS / request.param, folder)).checkpoints[-1]
    assert "sha256" in json.loads((saved.path / "manifest.json").read_text())["parts"]["model"]["files"]["model.json"]
    return saved


def flip_a_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def test_an_equal_part_has_an_equal_digest_in_a_new_checkpoint(old, tmp_path):
    state = old.read("model")
    assert save(tmp_path / "same", {"model": state}).digest("model") == old.files.digest("model")
    next(iter(state.values())).add_(1)
    assert save(tmp_path / "other", {"model": state}).digest("model") != old.files.digest("model")


def test_a_changed_bit_is_noticed(old, folder):
    flip_a_bit(old.path / "model.safetensors")
    assert "does not match its checksum" in sl.check_run(folder).problems[0]
    for action in (old.read, old.files.digest):
        with pytest.raises(DamagedCheckpointError, match="checksum"):
            action("model")


def test_the_mirror_checks_them_both_ways(old, folder, tmp_path):
    remote, warnings = Remote(str(tmp_path / "mirror")), []
    Uploader(remote, folder, warnings.append).upload()
    Downloader(remote, tmp_path / "back").download()
    assert (tmp_path / "back/checkpoints" / old.path.name / "model.safetensors").exists() and not warnings
    flip_a_bit(*tmp_path.glob(f"mirror/*/checkpoints/{old.path.name}.*/model.safetensors"))
    with contextlib.suppress(DamagedCheckpointError):  # if it is the only one
        (downloader := Downloader(remote, tmp_path / "again")).download()
    assert "model.safetensors does not match its checksum" in downloader.damage[0]
    flip_a_bit(old.path / "model.safetensors")
    with pytest.raises(RotatedError):
        Uploader(Remote(str(tmp_path / "second")), folder, warnings.append).upload()
    assert "model.safetensors does not match its checksum" in warnings[0]


def test_the_first_folders_of_format_3_have_them_too(folder):
    saved = sl.read_run(shutil.copytree(FOLDERS / "format-3/own-seeding", folder)).checkpoints[-1]
    assert not sl.check_run(folder).problems
    flip_a_bit(saved.path / "weight.safetensors")
    assert "does not match its checksum" in sl.check_run(folder).problems[0]
