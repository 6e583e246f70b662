import sys

import pytest

from steadyloop.cli import main

LINEAR = ["torch.nn:Linear", "--arg", "in_features=10", "--arg", "out_features=20", "--arg", "bias=false"]


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_table_has_the_counts_of_a_linear_layer(device, capsys):
    assert main(["profile", *LINEAR, "--input", "3x10", "--device", device]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[-3:] == ["200", "600", "1,200"]


def test_a_factory_in_a_file_takes_named_token_ids(tmp_path, capsys):
    source = "from torch import nn\ndef build(): return nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 2, bias=False))"
    (tmp_path / "lm.py").write_text(source)
    assert main(["profile", f"{tmp_path / 'lm.py'}:build", "--input", "input=1x5:int64"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[-3:] == ["36", "40", "80"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["torch.nn"], "names no factory"),
        (["torch.nn:Linea"], "Cannot import"),
        (["absent.py:Net"], "Cannot import"),
        (["torch.nn:Linear"], "--arg"),
        (["builtins:dict"], "must return an nn.Module"),
        (LINEAR, "shapes"),
        ([*LINEAR, "--device", "abacus"], "abacus"),
    ],
)
def test_a_mistake_gets_one_line(words, said, capsys):
    assert main(["profile", *words, "--input", "1x3"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line


@pytest.mark.parametrize("shape", ["1,3", "0x3", "1x3:text", "99999x99999"])
def test_a_wrong_shape_is_a_usage_error(shape, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["profile", *LINEAR, "--input", shape])
    assert stop.value.code == 2 and shape in capsys.readouterr().err
