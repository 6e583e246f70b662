import csv
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from support.runs import contents, killed, quiet_run, train

import steadyloop as sl
from steadyloop.cli import main
from steadyloop.cli.command import COMMANDS

COMMAND = [sys.executable, "-m", "steadyloop"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original") / "run"
    killed(train, folder, 12, {"lr": 0.1}, maximize="val/acc")
    return folder


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def edit(folder, start=None, **fields):
    record = json.loads((folder / "run.json").read_text()) | fields
    record["starts"][-1] |= start or {}
    (folder / "run.json").write_text(json.dumps(record))


def call(*words):
    return main([str(word) for word in words])


def test_ls_tells_every_status_apart_and_a_broken_run_hides_none(run, tmp_path, capsys):
    for status in ("running", "failed", "finished", "nonsense"):
        edit(shutil.copytree(run, tmp_path / f"was-{status}"), status=status)
    with quiet_run(tmp_path / "live", {"lr": 0.5}) as live:
        list(live.steps(1))
        assert call("ls", tmp_path, "--json") == 0
    listed = json.loads(capsys.readouterr().out)
    assert [x["status"] for x in listed] == ["running", "stopped", "failed", "finished", "unreadable", "crashed"]
    call("ls", tmp_path, "--status=finished", "--sort=best")
    header, first, second = map(str.split, capsys.readouterr().out.splitlines())
    assert (header[-1], first[-1], second[-1]) == ("lr", "0.1", "0.5")


def test_show_names_the_settings_checkpoints_and_command(run, capsys):
    edit(run, {"command": ["python", "my train.py"]})
    assert call("show", run) == 0
    shown = capsys.readouterr().out
    assert all(x in shown for x in ("stopped", "epoch 3/3", "val/acc", "0.1", "step-12", "python 'my train.py'"))
    call("show", run, "--json")
    assert json.loads(capsys.readouterr().out)["checkpoints"][-1]["step"] == 12


def newest(run):
    return sl.read_run(run).checkpoints[-1].path


def flip(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def append(run, text):
    with (run / "metrics.jsonl").open("a") as file:
        file.write(text)


# Each with the exit status of `check`.
MISHAPS = {
    "no run": (lambda run: (run / "run.json").unlink(), 2),
    "no folder": (shutil.rmtree, 2),
    "newer format": (lambda run: edit(run, format=99), 2),
    "odd start": (lambda run: edit(run, dict.fromkeys(["time", "end", "git", "command", "versions", "patch"], 7)), 0),
    "torn line": (lambda run: append(run, '{"step":13,"lo'), 0),
    "bad line": (lambda run: append(run, "nonsense\n"), 1),
    "lost rows": (lambda run: (run / "metrics.jsonl").unlink(), 1),
    "lost media": (lambda run: append(run, '{"step":13,"x":{"media":"text","path":"media/13/1-1-x.txt"}}\n'), 1),
    "flipped bit": (lambda run: flip(newest(run) / "model.safetensors"), 1),
    "cut manifest": (lambda run: (newest(run) / "manifest.json").write_text("{"), 1),
    "newer checkpoint": (lambda run: (newest(run) / "manifest.json").write_text('{"format": 99}'), 2),
    "lost checkpoints": (lambda run: shutil.rmtree(run / "checkpoints"), 1),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_bad_folder_gives_a_result_or_one_line_and_is_left_as_it_is(mishap, run, original, tmp_path, capsys):
    spoil, status = MISHAPS[mishap]
    spoil(run)
    before = contents(run)
    assert call("check", run) == status
    exports = [["export", "-o", tmp_path / name] for name in ("out.pt", "out.csv")]
    for words in (["ls"], ["show"], ["show", "--json"], ["diff", original], ["resume"], *exports):
        capsys.readouterr()
        failed, (out, err) = call(*words, run), capsys.readouterr()
        assert all(line.startswith("steadyloop: ") for line in err.splitlines())
        assert not failed or err.count("steadyloop: error:") == 1 or "different" in out
    assert contents(run) == before


def test_a_live_run_can_be_read_but_not_resumed(tmp_path, capsys):
    with quiet_run(folder := tmp_path / "run", save_every=1) as live:
        for _ in live.steps(3):
            live.log(x=1)
            for words in (["ls"], ["show"], ["check"], ["diff", folder], ["export", "-o", "-"]):
                assert call(*words, folder) == 0
        assert call("resume", folder) == 1
    assert "is running now" in capsys.readouterr().err


def test_escape_codes_markup_and_formulas_stay_text(run, original, tmp_path, capsys):
    texts = ["\x1b[2J\x9b1m\r", "[bold]<b>x", "=1+1", " +1", "-1+1", "@SUM(1)", "\t=1", "a;=1", "\ud800"]
    shutil.copytree(run, tmp_path / "plain")
    edit(run, {"command": texts[:-1], "host": texts[0]}, config={text: text for text in texts})
    append(run, json.dumps({"step": 13, **dict.fromkeys(texts, 1)}) + "\n")
    for words in (["ls", tmp_path], ["show", run], ["diff", run, original], ["resume", run], ["show", run, "--json"]):
        call(*words)
        shown = capsys.readouterr().out
        assert "[bold]<b>x" in shown and shown.replace("\n", "").isprintable()
    for words in (["ls", tmp_path, "--csv"], ["show", run, "--csv"], ["export", run, "-o", "-"]):
        call(*words)
        rows = csv.reader(capsys.readouterr().out.splitlines(), quoting=csv.QUOTE_NONNUMERIC)
        cells = [cell for row in rows for cell in row if isinstance(cell, str)]
        assert "'=1+1" in cells
        assert all(cell.isprintable() and not cell.strip().startswith(tuple("=+-@")) for cell in cells)


@pytest.mark.parametrize(("answer", "flags"), [("y\n", []), ("\n", []), (None, []), (None, ["--yes"])])
def test_resume_runs_the_command_in_its_directory_without_a_shell_only_if_agreed(run, tmp_path, answer, flags):
    script = "import sys; open('ran', 'w').write(' '.join(sys.argv[1:])); sys.exit(7)"
    edit(run, {"command": [sys.executable, "-c", script, "$HOME;*", "--fresh"], "cwd": str(tmp_path)})
    keyboard, terminal = pytest.importorskip("pty").openpty()
    os.write(keyboard, (answer or "").encode())
    stdin = terminal if answer else subprocess.DEVNULL
    done = subprocess.run([*COMMAND, "resume", run, *flags], stdin=stdin, capture_output=True, text=True, timeout=60)
    os.close(keyboard)
    os.close(terminal)
    assert str(tmp_path) in done.stdout and "'$HOME;*'" in done.stdout
    if flags or answer == "y\n":
        assert (done.returncode, (tmp_path / "ran").read_text()) == (7, "$HOME;*")
    else:
        assert done.returncode == 1 and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("start", "said"),
    [
        ({"command": ["python", "train.py", "--api-key", "**********"]}, "secrets were not recorded"),
        ({"command": ["python", "-Xfrozen_modules=off", "-m", "ipykernel_launcher", "-f", "k.json"]}, "notebook"),
        ({"command": ["python", "-i"]}, "typed or piped"),
        ({"command": ["python", "train.py", "fresh=true"]}, "start the run over"),
        ({"command": ["python", "train.py", "--fresh", "true"]}, "start the run over"),
        ({"command": ["python", "-u", "a.py", "--lr=1"], "world_size": 4}, "torchrun --nproc-per-node 4 a.py --lr=1"),
        ({"command": ["python", "train.py"], "cwd": "/no/such/folder"}, "which is not here"),
        ({"command": ["python", "a\0"]}, "no usable command"),
    ],
)
def test_resume_says_how_to_go_on_when_it_cannot(run, start, said, capsys):
    edit(run, start)
    assert call("resume", run) == 1
    assert said in capsys.readouterr().err


def test_resume_keeps_a_fresh_flag_that_is_turned_off_with_its_value(run, tmp_path, capsys):
    edit(run, {"command": ["python", "train.py", "--amp", "--fresh", "false"], "cwd": str(tmp_path)})
    assert call("resume", run) == 1  # There is no terminal to agree on.
    assert "python train.py --amp --fresh false\n" in capsys.readouterr().out


def test_commands_that_need_no_tensors_do_not_import_torch(original, tmp_path):
    killed(train, tmp_path, 5, {"lr": 0.1}, maximize="val/acc")
    killed(train, tmp_path, 12, {"lr": 0.1}, maximize="val/acc")
    calls = [["ls"], ["show"], ["check"], ["diff", str(original)], ["export", "-o", "-"]]
    script = (
        "import sys; from steadyloop.cli import main\n"
        f"assert not any(main([*words, {str(tmp_path)!r}]) for words in {calls})\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_reader_that_leaves_early_causes_no_traceback(original):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "show", original], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_with_an_example(name, capsys):
    with pytest.raises(SystemExit) as stop:
        call(name, "--help")
    assert stop.value.code == 0 and f"steadyloop {name} " in capsys.readouterr().out.partition("examples:")[2]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(("typed", "offered"), [("expo", "export"), ("diff --ig", "--ignore"), ("show ru", "run")])
def test_bash_completes_commands_flags_and_folders(run, typed, offered, capsys):
    assert call("completion", "bash") == 0
    script = capsys.readouterr().out
    function = re.search(r"^complete .*-F (\S+)", script, re.MULTILINE)[1]
    script += f"COMP_WORDS=(steadyloop {typed}); COMP_CWORD={len(typed.split())}; {function}; echo ${{COMPREPLY[@]}}"
    done = subprocess.run(["bash"], input=script, cwd=run.parent, capture_output=True, text=True)
    assert done.stdout.split() == [offered]
