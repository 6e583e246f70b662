"""Build and install the package as users do, and run it away from the checkout. The dependencies are borrowed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.processes import run_to_end
from support.recipes import SHORT

import steadyloop as sl

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.xdist_group("packages")

EVERY_RECIPE = """
import json, runpy, sys
from steadyloop.cli import main
for name, flags in json.loads(sys.argv[1]).items():
    assert main(["train", name, "--folder", f"installed/{name}", *flags]) == main(["new", name]) == 0
    sys.argv = [name.replace("-", "_") + ".py", *flags]
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The sdist, and the wheel that is made from it."""
    folder = tmp_path_factory.mktemp("dist")
    run_to_end([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT])
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz"))}


def install(source, target):
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", target]
    run_to_end([sys.executable, "-m", "pip", "install", *options, source])
    env = os.environ | {"PYTHONPATH": str(target)}
    where = [sys.executable, "-c", "import steadyloop; print(steadyloop.__file__)"]
    assert Path(subprocess.check_output(where, env=env, cwd=target.parent, text=True).strip()).is_relative_to(target)
    return env


def package_files(root):
    files = (path for path in (root / "steadyloop").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(root) for path in files if not path.name.startswith(".")}


def test_from_the_wheel_every_recipe_and_its_copy_make_the_same_run(built, tmp_path):
    env = install(built["wheel"], tmp_path / "site")
    assert package_files(tmp_path / "site") == package_files(ROOT / "src")
    run_to_end([sys.executable, "-c", EVERY_RECIPE, json.dumps(SHORT)], env=env, cwd=tmp_path)
    for name in SHORT:
        run = sl.read_run(tmp_path / "installed" / name)
        assert run.status == "finished"
        assert any({"test/acc", "test/mae"} & row.keys() for row in run.history)
        assert sl.diff_runs(run.folder, tmp_path / "runs" / name).equal
    assert (tmp_path / "neural_process.yaml").exists()


@pytest.mark.parametrize("kind", ["sdist", "git"])
def test_an_install_from_source_trains(built, tmp_path, kind):
    if kind == "git" and not (ROOT / ".git").exists():
        pytest.skip("needs a git clone")
    env = install(built.get(kind) or f"git+{ROOT.as_uri()}", tmp_path / "site")
    run_to_end([tmp_path / "site/bin/steadyloop", "train", "image", *SHORT["image"]], env=env, cwd=tmp_path)
    assert sl.read_run(tmp_path / "runs/image").status == "finished"
