"""Whatever is wrong with a checkpoint's files, reading it gives a clear error and runs nothing."""

import argparse
import contextlib
import copy
import dataclasses
import datetime
import errno
import hashlib
import json
import os
import pathlib
import sys
import types
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from support.stored import save

from steadyloop.checkpoint.reading import Checkpoint
from steadyloop.errors import CheckpointError, DamagedCheckpointError, FolderError

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|deprecated|invariant)")
FILES = ["manifest.json", "p.json", "p.safetensors"]


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "c", {"p": {"w": torch.arange(4.0), "a": np.arange(4.0)}}, {"step": 1}).path


def sign(folder, content):
    """Write a manifest with a valid checksum, computed as the format's description says."""
    content = {key: value for key, value in content.items() if key != "checksum"}
    checksum = hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps({**content, "checksum": checksum}))


def parsed(path):
    return json.loads(path.read_text())


def forge(folder, name, data):
    """Replace a file and its checksum, so that only the readers stand in the way."""
    (folder / name).write_bytes(data)
    content = parsed(folder / "manifest.json")
    content["parts"]["p"]["files"][name] = {"size": len(data), "xxh3_128": xxhash.xxh3_128_hexdigest(data)}
    sign(folder, content)


def read(folder, **options):
    return Checkpoint.open(folder).read("p", **options)


@pytest.mark.parametrize("name", FILES)
def test_every_changed_byte_and_every_cut_is_noticed(name, folder):
    data = (folder / name).read_bytes().rstrip(b"\n")
    for at in range(len(data)):
        for broken in (data[:at], data[:at] + bytes([data[at] ^ 2]) + data[at + 1 :]):
            (folder / name).write_bytes(broken)
            with pytest.raises(DamagedCheckpointError, match=name):
                read(folder)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("stand_in", ["nothing", "folder", "link", "pipe"])
def test_only_regular_files_are_read(name, stand_in, folder):
    if stand_in in ("link", "pipe") and os.name == "nt":
        pytest.skip("needs POSIX")
    moved = (folder / name).rename(folder.parent / "outside")
    makers = {"folder": os.mkdir, "link": lambda path: path.symlink_to(moved), "pipe": lambda p: os.mkfifo(p)}
    makers.get(stand_in, str)(folder / name)
    with pytest.raises(DamagedCheckpointError, match=name):
        Checkpoint.open(folder).verify()


def test_a_reformatted_manifest_and_extra_files_do_no_harm(folder):
    text = json.dumps(parsed(folder / "manifest.json"), indent=4, sort_keys=True)
    (folder / "manifest.json").write_bytes(("\ufeff" + text + "\n\n").replace("\n", "\r\n").encode())
    (folder / "notes").mkdir()
    (folder / ".DS_Store").touch()
    assert read(folder)["w"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("checksums", [{}, {"xxh3_128": "0" * 64}, {"xxh3_128": "0" * 32, "sha256": "0" * 64}])
def test_a_file_has_exactly_one_checksum(checksums, folder):
    content = parsed(folder / "manifest.json")
    files = content["parts"]["p"]["files"]
    assert files["p.json"].pop("xxh3_128") == xxhash.xxh3_128_hexdigest((folder / "p.json").read_bytes())
    files["p.json"] |= checksums
    sign(folder, content)
    with pytest.raises(DamagedCheckpointError, match="entry for 'p'"):
        Checkpoint.open(folder)


def test_a_newer_format_asks_for_an_upgrade(folder):
    sign(folder, {**parsed(folder / "manifest.json"), "format": 4})
    with pytest.raises(FolderError, match=r"version 4.*Upgrade"):
        Checkpoint.open(folder)


@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO])
def test_an_unreadable_file_is_not_taken_for_damage(code, folder, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    checkpoint = Checkpoint.open(folder)
    monkeypatch.setattr(pathlib.Path, "open", refuse)
    for action in (lambda: Checkpoint.open(folder), checkpoint.verify, lambda: checkpoint.read("p")):
        with pytest.raises(CheckpointError, match=os.strerror(code)) as caught:
            action()
        assert not isinstance(caught.value, DamagedCheckpointError)


def test_a_manifest_cannot_point_outside_its_folder(folder):
    content = parsed(folder / "manifest.json")
    files = content["parts"]["p"]["files"]
    files["../p.safetensors"] = files.pop("p.safetensors")
    sign(folder, content)
    with pytest.raises(DamagedCheckpointError, match="entry for 'p'"):
        Checkpoint.open(folder)


@pytest.mark.parametrize(
    ("block", "change", "reason"),
    [
        ("w", {"strides": [1 << 40]}, "reach far beyond"),
        ("a", {"strides": [-(1 << 40)]}, "reach far beyond"),
        ("w", {"shape": [1 << 40]}, "disagree"),
        ("a", {"dtype": "O"}, "Python objects"),
    ],
)
def test_a_small_file_cannot_ask_for_vast_memory_or_for_pointers(block, change, reason, folder):
    document = parsed(folder / "p.json")
    document["blocks"][block].update(change)
    forge(folder, "p.json", json.dumps(document).encode())
    with pytest.raises(DamagedCheckpointError, match=reason):
        read(folder)


@pytest.mark.parametrize("depth", [100, 100_000])
def test_deep_nesting_is_damage(depth, folder):
    forge(folder, "p.json", b'{"blocks":{},"value":' + b"[" * depth + b"]" * depth + b"}")
    with pytest.raises(DamagedCheckpointError):
        read(folder)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_tensors_from_a_gpu_load_where_there_is_none(folder):
    forge(folder, "p.json", (folder / "p.json").read_bytes().replace(b'"cpu"', b'"cuda"'))
    assert read(folder, devices=True)["w"].device.type == "cpu"


def test_a_file_can_neither_import_nor_call_anything(folder, monkeypatch):
    calls, module = [], types.ModuleType("lazy")
    module.__getattr__ = module.function = calls.append
    module.Finalised = dataclasses.make_dataclass("Finalised", [], namespace={"__del__": lambda _: calls.append(1)})
    monkeypatch.setitem(sys.modules, "lazy", module)
    for owner, name in [("this", "s"), ("lazy", "absent"), ("lazy", "function"), ("lazy", "Finalised")]:
        node = {"$": "dataclass", "module": owner, "class": name, "attributes": []}
        forge(folder, "p.json", json.dumps({"value": node, "blocks": {}}).encode())
        with pytest.raises(CheckpointError, match=name):
            read(folder)
    assert not calls and "this" not in sys.modules


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    ones = torch.ones(2, 2)
    value = [
        *(torch.nn.Parameter(ones.T), ones.to_sparse(), ones.to_sparse_csr(), ones[0].expand(2, 2)),
        torch.quantize_per_channel(ones, ones[0], ones[0].long(), 0, torch.qint8),
        *(np.ones(2, "i1,f4")[::-1], np.float32(1), {1: {2}}, defaultdict(list), deque([b"a"], 2), range(3)),
        argparse.Namespace(path=pathlib.Path("a"), day=datetime.date.min, big=1 << 99, size=ones.shape),
    ]
    folder = save(tmp_path_factory.mktemp("varied") / "c", {"p": value}, {"step": 1}).path
    return folder, {name: (folder / name).read_bytes() for name in FILES}


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


JUNK = [
    None,
    True,
    -1,
    0,
    1,
    3,
    1 << 40,
    1 << 70,
    0.5,
    "",
    "O",
    "../x",
    [],
    {},
    [0],
    [1 << 40] * 2,
    [[]],
    ...,
]


@pytest.mark.parametrize("name", FILES)
@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(data=st.data())
def test_a_malformed_file_with_a_valid_checksum_gives_a_value_or_is_damage(name, varied, data):
    folder, originals = varied
    for file, content in originals.items():
        (folder / file).write_bytes(content)
    text, tail = originals[name], b""
    if name == "p.safetensors":
        end = 8 + int.from_bytes(text[:8], "little")
        text, tail = text[8:end], text[end:]
    document = json.loads(text)
    spots = list(places(document))
    owner, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    new = data.draw(st.sampled_from(JUNK) | st.sampled_from([node[at] for node, at in spots]))
    if new is ...:
        del owner[key]
    else:
        owner[key] = copy.deepcopy(new)
    text = json.dumps(document).encode()
    if name == "manifest.json":
        sign(folder, document)
    else:
        forge(folder, name, len(text).to_bytes(8, "little") + text + tail if tail else text)
    with contextlib.suppress(DamagedCheckpointError, *([FolderError] if key == "format" else [])):
        checkpoint = Checkpoint.open(folder)
        for part in checkpoint.parts:
            checkpoint.read(part, devices=True)
