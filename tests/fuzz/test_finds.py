"""Spoilt folders that once broke a promise, each with the doors that it broke through."""

import shutil

import pytest
from fuzz.edits import RUNS, Expand, Put, Swap, Text, nested

import steadyloop as sl


def meta(*keys, to, file="last/manifest.json"):
    return Put(file, ("meta", *keys), to)


def value(part, *keys, to):
    return Put(f"last/{part}.json", ("value", *keys), to)


def piece(key, to, part="model"):
    return value(part, "items", 0, 1, key, to=to)


ENDING = "last/ending/manifest.json"
VERSIONS = ("attributes", 0, 1)
SETTINGS = ("extras", "settings", "opt", "state", "param_groups", 0)
ENDLESS = {"$": "int", "hex": "f" * 5000}
FINDS = {
    "an infinite setting": ("sharded", "resume", Put("run.json", ("starts", 0, "pid"), Text("1e999"))),
    "a deep config": ("sharded", "readers", Put("run.json", ("config",), nested(600))),
    "a start at no time": ("sharded", "resume", Put("run.json", ("starts", 0, "time"), "x")),
    "no starts": ("finished", "resume", Put("run.json", ("starts",), []), Put("run.json", ("status",), "failed")),
    "media as a step": ("sharded", "readers", Put("metrics.jsonl", (0, "step"), {"media": "", "path": "media/1/1-1-"})),
    "no objects": ("sharded", "readers", meta("objects", to=...)),
    "a place of the wrong type": ("sharded", "resume", meta("place", to=1)),
    "an unknown entry in a loop": ("sharded", "resume", meta("cursor", "stages", 0, "x", to=1)),
    "an ended loop without counters": (
        "finished",
        "resume",
        meta("cursor", "stages", 0, "seen", to=[], file=ENDING),
    ),
    "an ending without a place": (
        "finished",
        "resume",
        *(meta(key, to=..., file=ENDING) for key in ("place", "cursor")),
    ),
    "a mean that is no number": ("sharded", "resume", meta("means", "loss", 0, to="x")),
    "a journal with no top": ("sharded", "resume", value("@run", "journal", "items", 0, 0, "items", 0, to=5)),
    "NumPy's generator far out": ("killed", "resume", value("@run", "random", "numpy", "state", "pos", to=2**31 - 1)),
    "an odd random state": ("sharded", "resume", value("@run", "random", "python", "version", to=7)),
    "a gradient that is text": ("killed", "resume", value("@gradients", "probe/bias", to="x")),
    "versions that are a number": ("sharded", "readers", value("model", *VERSIONS, to=1)),
    "a hidden method": ("sharded", "readers", value("model", "attributes", 0, 0, to="items")),
    "a weight that is text": ("finished", "readers", value("model", "items", 0, 1, to="x")),
    "an endless integer": ("finished", "readers", value("opt", "param_groups", 0, "lr", to=ENDLESS)),
    "an endless setting": ("sharded", "resume", value("@run", *SETTINGS, "eps", to=ENDLESS)),
    "a vast whole": ("sharded", "readers", piece("shape", [1 << 36, 3])),
    "a piece without offsets": ("sharded", "readers", piece("offsets", ..., "model@1")),
    "a vast export": ("finished", "readers", Expand("last/model", "0.bias")),
    "a vast comparison": ("finished", "readers", Expand("last/model", "0.bias"), Expand("last/model", "2.bias")),
    "a vast item": (
        "sharded",
        "parts",
        Put("last/@run.json", ("blocks", "none"), {"dtype": "V2000000000", "shape": [0], "strides": [1]}),
        Put("last/@run.safetensors", ("none",), {"dtype": "U8", "shape": [0, 2 * 10**9], "data_offsets": [0, 0]}),
        value("@run", "feed", to={"$": "numpy.array", "block": "none"}),
    ),
    "a linked record": ("sharded", "readers", Swap("run.json", "link")),
    "a linked history": ("sharded", "resume", Swap("metrics.jsonl", "link")),
    "a linked log": ("sharded", "resume", Swap("log.txt", "link")),
    "a linked lock": ("sharded", "resume", Swap(".lock", "link")),
    "linked media": ("killed", "resume", Swap("media", "link")),
    "a linked checkpoint": ("sharded", "readers", Swap("last/", "link")),
    "a checkpoint that links to nothing": ("sharded", "readers", Swap("last/", "broken link")),
    "a pipe as the lock": ("sharded", "readers", Swap(".lock", "pipe")),
    "a step that is no number": ("killed", "resume", Swap("media/1²", "folder")),
}


@pytest.mark.parametrize("name", FINDS)
def test_a_folder_that_once_broke_a_promise_no_longer_does(sandbox, name):
    run, door, *edits = FINDS[name]
    sandbox.survives(run, edits, door)


def test_pieces_that_overlap_are_damage_and_never_uninitialised_memory(tmp_path):
    folder = shutil.copytree(RUNS / "sharded", tmp_path / "run")
    piece("offsets", [2, 0], "model@1").apply(folder)
    with pytest.raises(sl.errors.DamagedCheckpointError, match=r"'model'.*0\.weight.*do not make up the whole"):
        sl.read_run(folder).load()
