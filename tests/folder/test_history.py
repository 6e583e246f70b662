"""Reading a long history in blocks gives what reading each line by itself gives."""

import json
import random
import struct

import pytest

from steadyloop.analysis.differences import Parting, first_parting
from steadyloop.analysis.report.curves import Columns
from steadyloop.errors import FolderError
from steadyloop.folder import history

ROWS, ODD_AT = 9000, 4000  # in the second of three blocks


@pytest.fixture(scope="module")
def lines():
    draw = random.Random(0)
    numbers = struct.unpack(f"{ROWS}d", draw.randbytes(8 * ROWS))
    rows = [{"step": n, "epoch": 0, "time": n / 7, "loss": x if abs(x) < 1e200 else 0} for n, x in enumerate(numbers)]
    return [json.dumps(row | ({"val": 1 / 3} if row["step"] % 100 == 1 else {})) + "\n" for row in rows]


def written(folder, lines, odd=""):
    folder.mkdir(exist_ok=True)
    (folder / "metrics.jsonl").write_bytes("".join([*lines[:ODD_AT], odd, *lines[ODD_AT:]]).encode())
    return folder


@pytest.mark.parametrize(
    ("odd", "row"),
    [
        ('{"step":1,"loss":"NaN","x":-Infinity}\n', {"step": 1, "loss": float("nan"), "x": float("-inf")}),
        ('{"step":1,"done":true}\n', {"step": 1, "done": 1.0}),
        ('{"step":1,"done":false}\r\n', {"step": 1, "done": 0.0}),
        ('{"step":1.0,"epoch":2e0}\n', {"step": 1, "epoch": 2}),
        (f'{{"step":1,"x":{2**1010},"y":{2**70}}}\n', {"step": 1, "x": 2.0**1010, "y": 2**70}),
        ('{"step":1,"\\ud800":-0.0}\n', {"step": 1, "\ud800": -0.0}),
        ('\n \n\ufeff{"step":1}\r', {"step": 1}),
    ],
)
def test_a_row_of_any_spelling_is_read_among_plain_ones(tmp_path, lines, odd, row):
    expected = list(map(json.loads, lines))
    expected.insert(ODD_AT, row)
    assert list(map(repr, history.read_history(written(tmp_path, lines, odd)))) == list(map(repr, expected))


@pytest.mark.parametrize(
    "odd",
    [
        '{"step":1},{"step":2}\n',
        '{"step":1},0,{"step":2}\n',
        '{"step":1\n"x":2}\n{"step":1},{"step":2}\n',
        '{"step":1,\r"x":2}\n',
        '{"step":-1}\n',
        f'{{"step":{2**53 + 1}}}\n',
        '{"step":1,"epoch":0.5}\n',
        '{"step":1,"x":null}\n',
        '{"step":1,"x":{}}\n',
        '{"loss":1}\n',
        "[1]\n",
    ],
)
def test_a_damaged_line_is_named_after_the_rows_before_it(tmp_path, lines, odd):
    rows = []
    with pytest.raises(FolderError, match=f"Line {ODD_AT + 1} of"):
        rows += (row["step"] for row in history.read_history(written(tmp_path, lines, odd)))
    assert rows == list(range(ODD_AT))


def test_long_histories_part_at_their_first_difference(tmp_path, lines):
    a = written(tmp_path / "a", [*lines, '{"step":9000,"loss":1}\n'])
    b = written(tmp_path / "b", [*lines, '{"step":9000,"loss":2}\n', "damage\n"], '{"step":3999,"perf/x":1}\n')
    assert first_parting(a, b) == Parting(9000, "loss", 1, 2)


def test_curves_hold_every_value_of_a_long_history(tmp_path, lines):
    columns, rows = Columns(written(tmp_path, lines)), list(map(json.loads, lines))
    assert list(columns.numbers) == ["loss", "val"] and columns.last_time == rows[-1]["time"]
    for name in columns.numbers:
        assert list(zip(*columns.points(name), strict=True)) == [(x["step"], x[name]) for x in rows if name in x]
