"""Every sample in the README and the manual works.

A page's Python blocks run in order, in one namespace and an empty directory. One that uses `run` without opening it
gets an open run. `support/manual_prelude.py` has the other names that a fragment may take for granted. A block that
cannot run here has `<!-- not run: REASON -->` on the line above it.
"""

import ast
import contextlib
import os
import sys
import types
from unittest import mock

import pytest
from support.manual import OTHER, PAGES, PYTHON, SHELL, blocks_of, steadyloop_calls
from support.manual_prelude import SELF_CONTAINED, SET_UP, prelude

import steadyloop as sl
from steadyloop.cli.command import build_parser

BLOCKS = [block for page in PAGES for block in blocks_of(page)]
# The quick start runs as a real script, in a test of its own.
WITH_PYTHON = [page for page in PAGES if blocks_of(page, PYTHON) and page.name != "quick-start.md"]
CALLS = [
    pytest.param(call, id=f"{block.page.name}: {' '.join(call)}")
    for block in BLOCKS
    if block.language not in PYTHON
    for command in block.commands()
    if "steadyloop" in command
    for call in steadyloop_calls(command)
]


def needs_an_open_run(block):
    uses = [node for node in ast.walk(ast.parse(block.text)) if isinstance(node, ast.Name) and node.id == "run"]
    return uses and not any(isinstance(node.ctx, ast.Store) for node in uses)


def execute(block, names):
    before = set(names)
    with contextlib.ExitStack() as stack:
        if needs_an_open_run(block):
            names["run"] = stack.enter_context(sl.Run(f"runs/line-{block.line}", progress=False))
        exec(block.compile(), names)
    for name in sorted(set(names) - before):
        if name.startswith("test_") and isinstance(names[name], types.FunctionType):
            names[name]()


@pytest.mark.parametrize("page", WITH_PYTHON, ids=lambda page: page.name)
def test_the_python_samples_of_a_page_run(page, tmp_path, monkeypatch, request):
    script = types.ModuleType("__main__")
    names = vars(script)
    names.update({} if page.name in SELF_CONTAINED else prelude())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", script)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    set_up = SET_UP[page.name](names, request) if page.name in SET_UP else contextlib.nullcontext()
    with mock.patch.dict(os.environ), set_up:
        for block in blocks_of(page, PYTHON):
            if not block.excuse:
                execute(block, names)


def test_few_samples_are_excused_and_each_has_a_reason_and_compiles():
    excused = [block for block in BLOCKS if block.excuse is not None]
    assert len(excused) <= 4
    for block in excused:
        assert len(block.excuse.split()) >= 3, f"{block.page}:{block.line} needs a reason"
        if block.language in PYTHON:
            block.compile()


def test_no_sample_escapes_under_another_label():
    for block in BLOCKS:
        place = f"{block.page}:{block.line}"
        assert block.language in (*PYTHON, *SHELL, *OTHER), f"{place} has an unknown language"
        if block.language in OTHER:
            assert not block.text.startswith(("import ", "from ", "with ", "steadyloop ")), f"{place} needs a language"


def test_every_page_with_a_set_up_has_samples():
    assert {*SET_UP, *SELF_CONTAINED} <= {page.name for page in WITH_PYTHON}


@pytest.fixture(scope="module")
def parser():
    return build_parser()


@pytest.mark.parametrize("arguments", CALLS)
def test_a_shell_sample_is_a_valid_command_line(arguments, parser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        parsed = parser.parse_args(arguments)
    except SystemExit as end:  # as after --help
        assert end.code == 0
    else:
        if arguments[0] == "train":
            parsed.settings.build()


def test_commands_are_found_behind_variables_and_before_redirections():
    line = "A=1 steadyloop ls 'my runs' --csv > out.csv && steadyloop show a  # both"
    assert steadyloop_calls(line) == [["ls", "my runs", "--csv"], ["show", "a"]]
