"""Ways to spoil a run folder, and Hypothesis strategies that choose among them.

After each edit the checksums are made to fit again, so that only the readers stand in the way. Nothing here uses
steadyloop: the formats are as the manual describes them.
"""

import contextlib
import copy
import functools
import hashlib
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hypothesis import strategies as st

RUNS = Path(__file__).parent.parent / "released" / "format-1"


class Text(str):
    """JSON that is put into the file as it is, since `json.dumps` would not write it."""

    def __repr__(self):
        return f"Text({str(self)!r})" if len(self) < 60 else f"Text({self[:20]!r} ... of length {len(self)})"


def nested(depth):
    return Text('{"a":' * depth + "0" + "}" * depth)


def parse(path):
    data = path.read_bytes()
    if path.suffix == ".safetensors":
        data = data[8 : 8 + int.from_bytes(data[:8], "little")]
    return [json.loads(line) for line in data.splitlines()] if path.suffix == ".jsonl" else json.loads(data)


def write(path, document):
    def dumps(value):
        return json.dumps(value, default=repr).encode()

    verbatim = {}

    def marked(node):
        if isinstance(node, Text):
            verbatim[mark := f"<verbatim {len(verbatim)}>"] = node
            return mark
        if isinstance(node, dict):
            return {key: marked(item) for key, item in node.items()}
        return [marked(item) for item in node] if isinstance(node, list) else node

    document = marked(document)
    is_lines = path.suffix == ".jsonl" and isinstance(document, list)
    data = b"".join(dumps(row) + b"\n" for row in document) if is_lines else dumps(document)
    for mark, text in verbatim.items():
        data = data.replace(dumps(mark), text.encode())
    if path.suffix == ".safetensors":
        old = path.read_bytes()
        data = len(data).to_bytes(8, "little") + data + old[8 + int.from_bytes(old[:8], "little") :]
    path.write_bytes(data)


def sign(path):
    """Make the manifest beside a file, if there is one that can still be read, vouch for it."""
    manifest = path.with_name("manifest.json")
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        content = parse(manifest)
        for entry in content["parts"].values() if path != manifest else ():
            if path.name in entry["files"]:
                data = path.read_bytes()
                entry["files"][path.name] = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        content.pop("checksum", None)
        canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
        manifest.write_text(json.dumps({**content, "checksum": hashlib.sha256(canonical.encode()).hexdigest()}))


def locate(folder, name):
    """`last/` stands for the newest checkpoint to resume from, and `best/` for the newest best one."""
    first, _, rest = name.partition("/")
    if first not in ("last", "best"):
        return folder / name
    found = [path for path in sorted(folder.glob("checkpoints/*")) if path.name.endswith("-best") == (first == "best")]
    return found[-1] / rest


@dataclass(frozen=True)
class Put:
    """Replace the JSON node at a path of keys, or delete it if the value is `...`."""

    file: str
    keys: tuple
    value: Any

    def apply(self, folder):
        path = locate(folder, self.file)
        holder = [parse(path)]
        *way, key = (0, *self.keys)
        owner = functools.reduce(lambda node, step: node[step], way, holder)
        if self.value is ...:
            del owner[key]
        else:
            owner[key] = copy.deepcopy(self.value)
        write(path, holder[0] if holder else None)
        sign(path)


@dataclass(frozen=True)
class Splice:
    """Replace `length` bytes."""

    file: str
    start: int
    length: int
    data: bytes

    def apply(self, folder):
        path = locate(folder, self.file)
        old = path.read_bytes()
        path.write_bytes(old[: self.start] + self.data + old[self.start + self.length :])
        sign(path)


@dataclass(frozen=True)
class Expand:
    """Repeat a tensor 2**36 times by a stride of 0, which is valid, and takes no more room in the file."""

    part: str
    block: str

    def apply(self, folder):
        layout = parse(locate(folder, f"{self.part}.json"))["blocks"][self.block]
        entry = parse(locate(folder, f"{self.part}.safetensors"))[self.block]
        vast = layout | {"shape": [1 << 36, *layout["shape"]], "strides": [0, *layout["strides"]]}
        Put(f"{self.part}.json", ("blocks", self.block), vast).apply(folder)
        Put(f"{self.part}.safetensors", (self.block, "shape"), [1, *entry["shape"]]).apply(folder)


@dataclass(frozen=True)
class Swap:
    """Put something else in the place of a file or a folder."""

    file: str
    kind: str

    def apply(self, folder):
        path, outside = locate(folder, self.file), folder.parent.parent / "outside"
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch()
        shutil.move(path, outside)
        makers = {
            "nothing": lambda: None,
            "file": path.touch,
            "folder": path.mkdir,
            "pipe": lambda: os.mkfifo(path),
            "link": lambda: path.symlink_to(outside),
            "broken link": lambda: path.symlink_to(outside / "absent"),
            "loop": lambda: path.symlink_to(path),
        }
        makers[self.kind]()


STAND_INS = ["nothing", "file", "folder", "pipe", "link", "broken link", "loop"]
NUMBERS = [-1, 0, 1, 2, 625, 1 << 31, 1 << 40, (1 << 63) - 1, 1 << 70, 10**400, -(1 << 40), 0.5, 1e308]
WORDS = ["", "O", "NaN", "a\0b", "\ud800", "²", "../../outside", "/", "x" * 5000, "V2000000000", "meta", "items"]
JUNK = [
    *(..., None, True, False, [], {}, [0], [[]], [None], ["x"], [1 << 36] * 2, {"x": 1}, {"x": {}}, {"$": "x"}),
    *(Text("NaN"), Text("1e999"), Text("9" * 5000), nested(70), nested(600), nested(100_000)),
    {"$": "int", "hex": "f" * 5000},
    {"$": "range", "items": [0, 1 << 50, 1]},
    {"$": "tuple", "items": []},
    {"$": "dict", "items": [[1, 2]]},
    {"$": "constant", "name": "bytes"},
    {"$": "OrderedDict", "items": [], "attributes": [["items", 1], ["keys", 1], ["_metadata", 1]]},
    {"media": "text", "path": "media/../../../outside"},
    {"media": "image", "path": "media/1/1-1-" + "x" * 5000},
]


def nodes_of(node, keys=()):
    yield keys, node
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield from nodes_of(node[key], (*keys, key))


@functools.cache
def _nodes(run, file):
    return list(nodes_of(parse(locate(RUNS / run, file))))


@st.composite
def puts(draw, run, files, under=()):
    """Replace, delete or retype a node. `under` keeps to one branch."""
    file, chance = draw(st.sampled_from(files)), draw(st.randoms(use_true_random=True))
    everything = _nodes(run, file)
    nodes = [(keys, node) for keys, node in everything if keys[: len(under)] == under]
    if chance.random() < 0.5:  # Most nodes are leaves, so give each depth the same chance half of the time.
        depth = chance.choice(sorted({len(keys) for keys, _ in nodes}))
        nodes = [(keys, node) for keys, node in nodes if len(keys) == depth]
    keys, old = chance.choice(nodes)
    others = [node for _, node in everything]
    alike = [node for node in (*NUMBERS, *WORDS, *chance.choices(others, k=20)) if type(node) is type(old)]
    return Put(file, keys, chance.choice(chance.choice([JUNK, NUMBERS + WORDS, others, alike or JUNK])))


@st.composite
def splices(draw, run, files):
    file = draw(st.sampled_from(files))
    size = locate(RUNS / run, file).stat().st_size
    data = st.binary(max_size=8) | st.sampled_from([b"\n", b"\r", b'"', b"\xef\xbb\xbf", b"-", b"999999999", b"e999"])
    return Splice(file, draw(st.integers(0, size)), draw(st.sampled_from([0, 1, 8, size])), draw(data))


def expansions(run, parts):
    blocks = [(part, block) for part in parts for block in parse(locate(RUNS / run, f"{part}.json"))["blocks"]]
    return st.sampled_from([Expand(*block) for block in blocks])


def swaps(names):
    return st.builds(Swap, st.sampled_from(names), st.sampled_from(STAND_INS))


def spoilings(run, files, under=()):
    """Mostly one edit, since the first fault that a reader meets hides the rest."""
    put = puts(run, files, under)
    one, two = st.lists(put, min_size=1, max_size=1), st.lists(put, min_size=2, max_size=3)
    return st.integers(0, 9).flatmap(lambda n: one if n < 7 else two if n < 9 else st.tuples(splices(run, files)))
