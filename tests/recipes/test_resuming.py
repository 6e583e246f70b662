"""What holds for every recipe."""

import sys

import pytest
from support.processes import torchrun
from support.recipes import SHORT

import steadyloop as sl
from steadyloop.recipes.settings import RECIPES, source_of

CASES = [pytest.param(name, SHORT[name], id=name) for name in RECIPES]
CASES.append(pytest.param("image", [*SHORT["image"], "--distill", "--teacher-epochs", "1"], id="distilled"))


@pytest.mark.usefixtures("forked")
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("name", "flags"), CASES)
def test_a_recipe_passes_verify(name, flags, ranks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = [sys.executable, str(source_of(name)), *flags]
    verdict = sl.verify(command if ranks == 1 else torchrun(ranks, command), steps=10)
    assert verdict, f"{verdict}\n{verdict.output}"
    assert verdict.kills and not verdict.notes and not verdict.untracked
