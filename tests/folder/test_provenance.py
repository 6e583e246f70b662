import json
import os
import subprocess
import sys
import types

import pytest
import torch

from steadyloop.folder import code
from steadyloop.folder.code import code_patch
from steadyloop.folder.provenance import describe_start


def git(folder, *arguments, stdin=None):
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org", *arguments]
    return subprocess.check_output(command, cwd=folder, input=stdin).decode().strip()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def make_repository(folder, files):
    write(folder, files)
    git(folder, "init", "-q", "-b", "trunk")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "First")
    return folder


def rebuilt(repo, patch):
    """Apply the patch to a fresh clone."""
    clone = repo.parent / "clone"
    git(repo.parent, "clone", "-q", str(repo), str(clone))
    git(clone, "apply", "--whitespace=nowarn", stdin=patch)
    return contents(clone)


def set_script(monkeypatch, path):
    monkeypatch.setitem(sys.modules, "__main__", types.SimpleNamespace(__file__=path and str(path)))


@pytest.fixture(autouse=True)
def outside_any_repository(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.chdir(tmp_path)
    set_script(monkeypatch, None)


@pytest.fixture
def repo(tmp_path, monkeypatch):
    files = {"train.py": b"lr = 1\n", "old.py": b"old\n", "logo.bin": b"\0\1", ".gitignore": b"ignored.py\n"}
    folder = make_repository(tmp_path / "repo", files)
    set_script(monkeypatch, folder / "train.py")
    return folder


def test_a_start_is_described_in_plain_json(repo):
    start = describe_start()
    assert json.loads(json.dumps(start, allow_nan=False)) == start
    assert (start["command"], start["pid"], start["cwd"]) == (sys.orig_argv, os.getpid(), str(repo.parent))
    assert start["versions"]["torch"] == torch.__version__
    assert start["machine"]["cpu_capability"] == torch.backends.cpu.get_cpu_capability()
    assert start["git"] == {"commit": git(repo, "rev-parse", "HEAD"), "branch": "trunk", "dirty": False}
    assert code_patch() == b""


def test_a_detached_head_has_no_branch_and_only_code_makes_it_dirty(repo):
    git(repo, "checkout", "-q", "--detach")
    write(repo, {"runs/a/run.json": b"{}"})
    assert describe_start()["git"] == {
        "commit": git(repo, "rev-parse", "HEAD"),
        "branch": None,
        "dirty": False,
    }
    write(repo, {"new.py": b""})
    assert describe_start()["git"]["dirty"]


def test_the_patch_rebuilds_the_working_tree_from_the_commit(repo):
    write(repo, {"staged.py": b"one\n"})
    git(repo, "add", "staged.py")
    git(repo, "mv", "old.py", "moved.py")
    write(repo, {"staged.py": b"two\n", "train.py": b"lr = 2\n", "logo.bin": b"\0\2\3"})
    write(repo, {"pkg/__init__.py": b"", "crlf.py": b"a\r\nb\r\n", "open.sh": b"no end", "blank.py": b"\n"})
    write(repo, {'caf\u00e9 "x" [1].yaml': b"\xe9\ndiff --git a b\n", "-dash.py": b"x\n"})
    assert rebuilt(repo, code_patch()) == contents(repo)


def test_a_file_taken_out_of_the_index_is_still_rebuilt(repo):
    git(repo, "rm", "-q", "--cached", "old.py")
    assert rebuilt(repo, code_patch()) == contents(repo)


def test_secrets_data_links_and_the_run_folder_stay_out(repo):
    write(repo, {".env": b"KEY=\n"})
    git(repo, "add", ".env")
    git(repo, "commit", "-qm", "Second")
    names = [".env", "conf/secrets.yaml", "api_key.py", "id_rsa", "data.csv", "ignored.py", "runs/a/copy.py"]
    write(repo, dict.fromkeys([*names, "env/lib/site-packages/x.py", "../outside.py"], b"PRIVATE\n"))
    write(repo, {"tokenizer.py": b"kept\n"})
    (repo / "link.py").symlink_to(repo.parent / "outside.py")
    patch = code_patch(exclude=[repo / "runs/a"])
    assert b"PRIVATE" not in patch
    assert rebuilt(repo, patch)["tokenizer.py"] == b"kept\n"


def test_what_is_too_large_is_named_and_the_rest_still_applies(repo, monkeypatch):
    monkeypatch.setattr(code, "MAX_PATCH_BYTES", 2000)
    large = b"x\n" * code.MAX_FILE_BYTES
    write(repo, {"old.py": large, "table.py": large, "a.py": b"a" * 1200, "b.py": b"b" * 1200, "train.py": b"2"})
    patch = code_patch()
    notes = patch.partition(b"diff --git")[0]
    assert all(name in notes for name in (b"old.py", b"table.py", b"b.py"))
    files = rebuilt(repo, patch)
    assert (files["old.py"], files["train.py"], files["a.py"]) == (b"old\n", b"2", b"a" * 1200)


def test_the_index_is_untouched_and_diff_settings_are_ignored(repo):
    write(repo, {".git/info/attributes": b"*.py diff=loud\n", "train.py": b"lr = 2\n"})
    for key in ("diff.external", "diff.loud.textconv", "diff.loud.command", "core.fsmonitor"):
        git(repo, "config", key, "touch ran #")
    git(repo, "config", "diff.noprefix", "true")
    git(repo, "config", "color.ui", "always")
    os.utime(repo / "old.py", (1, 1))  # Plain `git status` would now refresh the index.
    index = (repo / ".git/index").read_bytes()
    describe_start()
    patch = code_patch()
    assert (repo / ".git/index").read_bytes() == index
    assert not (repo / "ran").exists()
    assert rebuilt(repo, patch) == contents(repo)


def test_the_scripts_repository_wins_unless_the_script_is_only_installed_there(repo, tmp_path, monkeypatch):
    other = make_repository(tmp_path / "other", {"a.py": b"a"})
    monkeypatch.chdir(other)
    assert describe_start()["git"]["commit"] == git(repo, "rev-parse", "HEAD")
    write(repo, {"env/pyvenv.cfg": b""})
    for installed in ("env/bin/tool", "env/lib/python3/site-packages/tool/__main__.py"):
        write(repo, {installed: b""})
        set_script(monkeypatch, repo / installed)
        assert describe_start()["git"]["commit"] == git(other, "rev-parse", "HEAD")


def test_before_the_first_commit_the_patch_holds_the_sources(tmp_path):
    git(tmp_path, "init", "-q", "-b", "trunk")
    write(tmp_path, {"a.py": b"a\n", "b.py": b"b\n"})
    git(tmp_path, "add", "a.py")
    assert describe_start()["git"] == {"commit": None, "branch": "trunk", "dirty": True}
    patch = code_patch()
    for name in ("a.py", "b.py"):
        (tmp_path / name).unlink()
    git(tmp_path, "apply", stdin=patch)
    assert contents(tmp_path) == {"a.py": b"a\n", "b.py": b"b\n"}


def test_no_repository_is_no_error():
    assert (describe_start()["git"], code_patch()) == (None, b"")


@pytest.mark.parametrize("program", [None, "exit 128", "exec /bin/sleep 600"], ids=["absent", "fails", "hangs"])
def test_trouble_with_git_never_stops_a_run(repo, tmp_path, monkeypatch, program):
    write(repo, {"train.py": b"changed"})
    if program:
        (tmp_path / "git").write_text(f"#!/bin/sh\n{program}\n")
        (tmp_path / "git").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(code, "GIT_SECONDS", 0.1)
    assert (describe_start()["git"], code_patch()) == (None, b"")
