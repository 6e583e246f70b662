"""Write the folders of `format-N/` or `b201abd/`, and what the same runs give when left alone.

Usage: PYTHONPATH=SRC_OF_A_RELEASE python write.py NEW_FOLDER [exact | own | seeding | pieces]
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import steadyloop as sl

IMAGE = ["train", "image", "--epochs", "3", "--width", "8", "--depth", "1"]
VARIED = """\
import os, signal, sys
import steadyloop as sl
from released import varied
def kill(run):
    sl.read_run(run.folder)
    os.kill(os.getpid(), signal.SIGKILL)
varied.train(sys.argv[1], kill if sys.argv[1] == "killed" else None)
"""


def on_ranks(count, script, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    command = [sys.executable, f"released/{script}.py", *arguments]
    places = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
    ranks = [subprocess.Popen(command, env=os.environ | job | place) for place in places]
    return [rank.wait() for rank in ranks]


def stop_the_recipe(command, folder):
    with subprocess.Popen([*command, folder]) as process:
        history = Path(folder, "metrics.jsonl")
        while process.poll() is None and not (history.exists() and b"val/" in history.read_bytes()):
            time.sleep(0.001)
        time.sleep(0.01)
        process.terminate()
    assert sl.read_run(folder).status == "stopped", "The signal came too late. Try again."


def outcome(folder):
    run = sl.read_run(folder)
    state = run.load()
    modules = {name: state[name] for name in ("model", "ema", "probe") if name in state}
    return {
        "history": [{name: value for name, value in row.items() if name != "time"} for row in run.history],
        "modules": {
            name: {key: [round(x, 6) for x in value.flatten().tolist()] for key, value in weights.items()}
            for name, weights in modules.items()
        },
    }


def neutralise(folder):
    """Take out the names of this machine. None of them is under a checksum."""
    (folder / ".lock").unlink()
    (folder / ".log.tmp").unlink(missing_ok=True)
    record = json.loads((folder / "run.json").read_text())
    for start in record["starts"]:
        start.update(cwd="/project", host="host", pid=1, command=["python", *start["command"][1:]])
    record |= {"folder": f"/project/{folder.name}"} if "folder" in record else {}
    (folder / "run.json").write_text(json.dumps(record, indent=2) + "\n")
    log = (folder / "log.txt").read_text()
    (folder / "log.txt").write_text(log.replace(sys.executable, "python").replace(str(Path.cwd()), "/project"))


def keep(target, names):
    for name in names:
        neutralise(Path(name))
        shutil.copytree(name, target / name)


def write_exact(target):
    assert subprocess.call([sys.executable, "released/exact.py", "one-rank", "10"]) == -signal.SIGKILL
    subprocess.check_call([sys.executable, "released/exact.py", "one-rank-unbroken"])
    assert all(on_ranks(2, "exact", "two-ranks", "10"))
    assert not any(on_ranks(2, "exact", "two-ranks-unbroken"))
    assert all(on_ranks(3, "summed", "three-ranks", "4"))
    assert all(on_ranks(3, "summed", "three-ranks-unsaved", "2"))
    assert not any(on_ranks(3, "summed", "three-ranks-unbroken"))
    keep(target, [path.name for path in Path().glob("*-rank*")])


def write_own(target):
    assert all(on_ranks(2, "own", "own", "10"))
    assert not any(on_ranks(2, "own", "own-unbroken"))
    keep(target, ("own", "own-unbroken"))


def write_seeding(target):
    for name, last in (("own-seeding", ["1", "14"]), ("own-seeding-unbroken", ["1"])):
        for arguments in (["4", "9"], last):
            subprocess.call([sys.executable, "released/own_seeding.py", name, *arguments])
        sl.thin(name, 1, yes=True)
        sl.attach(name, {"test/acc": 0.5}, step=12)
        keep(target, [name])


def write_pieces(target):
    assert all(on_ranks(3, "in_pieces", "pieces", "6"))
    assert not any(on_ranks(2, "in_pieces", "pieces-unbroken"))
    keep(target, ("pieces", "pieces-unbroken"))


def write_varied(target):
    assert subprocess.call([sys.executable, "-c", VARIED, "killed"]) == -signal.SIGKILL
    subprocess.check_call([sys.executable, "-c", VARIED, "killed-unbroken"])
    assert all(on_ranks(2, "sharded", "sharded", "7"))
    assert not any(on_ranks(2, "sharded", "sharded-unbroken"))
    subprocess.check_call([sys.executable, "released/sharded.py", "finished"])
    recipe = [sys.executable, "-m", "steadyloop", *IMAGE, "--folder"]
    stop_the_recipe(recipe, "image")
    subprocess.check_call([*recipe, "image-unbroken"])
    keep(target, ("killed", "finished", "sharded", "image"))
    for name in ("killed-unbroken", "sharded-unbroken", "image-unbroken"):
        (target / f"{name}.json").write_text(json.dumps(outcome(name), separators=(",", ":")) + "\n")


if __name__ == "__main__":
    destination = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:  # Outside any repository, so that no patch is recorded.
        os.chdir(scratch)
        shutil.copytree(Path(__file__).parent, "released", ignore=shutil.ignore_patterns("format-*"))
        writers = {"exact": write_exact, "own": write_own, "seeding": write_seeding, "pieces": write_pieces}
        (writers[sys.argv[2]] if sys.argv[2:] else write_varied)(destination)
