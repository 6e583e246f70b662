import ast
import sys

import pytest
from support.processes import run_to_end, started
from support.runs import assert_same_run

import steadyloop as sl
from steadyloop.cli import main
from steadyloop.recipes.settings import RECIPES, source_of

TINY = ["--epochs", "1", "--epoch-steps", "2", "--width", "8"]


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_uses_only_the_public_interface(name):
    nodes = list(ast.walk(ast.parse(source_of(name).read_text())))
    imported = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    imported += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert [module for module in imported if module.startswith("steadyloop")] == ["steadyloop"]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    assert {node.attr for node in attributes if getattr(node.value, "id", None) == "sl"} <= set(sl.__all__)
    assert {node.attr for node in attributes if node.attr.startswith("_")} <= {
        "__init__",
        "_replace",
    }  # of a NamedTuple


def test_the_copy_makes_the_same_run_as_the_recipe(tmp_path, capsys):
    assert main(["new", "image", "--folder", "my project"]) == 0
    assert "Train with: python 'my project/image.py'" in capsys.readouterr().out
    assert "steadyloop train" not in (tmp_path / "my project/image.py").read_text()
    run_to_end([sys.executable, "my project/image.py", *TINY])
    assert main(["train", "image", "--folder", "reference", *TINY]) == 0
    assert_same_run(tmp_path / "runs/image", tmp_path / "reference")


def test_the_copy_answers_a_mistake_with_a_message_and_its_remedy():
    main(["new", "image"])
    run_to_end([sys.executable, "image.py", *TINY])
    for flags, text in [(["--lr", "1"], "add --fresh"), (["--ema", "2"], "ema is 2.0"), (["--data", "lost"], "lost")]:
        with started([sys.executable, "image.py", *TINY, *flags]) as process:
            output = process.communicate()[0]
        assert process.returncode == 1 and text in output and "Traceback" not in output
    run_to_end([sys.executable, "image.py", *TINY, "--lr", "1e-4", "--fresh"])
    assert sl.read_run("runs/image").config["lr"] == 1e-4


@pytest.mark.parametrize("mine", ["neural_process.py", "neural_process.yaml"])
def test_no_file_of_the_user_is_replaced(tmp_path, capsys, mine):
    (tmp_path / mine).write_text("mine")
    assert main(["new", "neural-process"]) == 1
    assert f"{mine} exists already" in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {mine: "mine"}


def test_a_folder_that_is_a_file_is_named(tmp_path, capsys):
    (tmp_path / "taken").touch()
    assert main(["new", "image", "--folder", "taken"]) == 1
    assert "Cannot write to taken" in capsys.readouterr().err
