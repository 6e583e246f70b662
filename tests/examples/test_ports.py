"""A script is ported in ten lines, and keeps its weights bit for bit, also after kills."""

import difflib
import sys
from pathlib import Path

import pytest
import torch
from support.processes import command, outputs_of, run_ranks, run_to_end, started, started_ranks
from support.runs import assert_identical

import steadyloop as sl

PORTS = Path(__file__).parents[2] / "examples" / "ports"
KILLS = {"by_hand": (70, 95), "with_workers": (8, 37, 32), "with_ddp": (10, 17)}


@pytest.mark.parametrize("name", KILLS)
def test_a_port_adds_at_most_ten_lines_and_indents_none_anew(name):
    original, port = ((PORTS / f"{name}{x}.py").read_text().splitlines() for x in ("", "_ported"))
    changes = [line for line in difflib.ndiff(original, port) if line[0] in "+-"]
    added, removed = ([line[2:] for line in changes if line[0] == sign] for sign in "+-")
    assert len(added) <= 10
    assert not {line.strip() for line in added} & {line.strip() for line in removed}
    assert len(removed) <= 2  # the loops


@pytest.mark.parametrize("name", KILLS)
def test_a_port_gives_the_originals_weights_also_after_kills(tmp_path, name):
    def train(script, folder, kill=None):
        words = [str(PORTS / f"{script}.py"), str(tmp_path / folder)]
        words = command("killed_after.py", kill, *words) if kill else [sys.executable, *words]
        if not kill:
            return run_ranks(3, words)[0] if name == "with_ddp" else run_to_end(words)
        with started_ranks(3, words) if name == "with_ddp" else started(words) as processes:
            return outputs_of(processes if name == "with_ddp" else [processes])[0]

    train(name, "original")
    said = train(f"{name}_ported", "port")
    said += "".join(train(f"{name}_ported", "killed", kill) for kill in (*KILLS[name], None))
    for folder in ("port", "killed"):
        assert_identical(*(torch.load(tmp_path / x / "model.pt") for x in (folder, "original")))
    assert sl.diff_runs(tmp_path / "port", tmp_path / "killed").equal
    assert len({start["step"] for start in sl.read_run(tmp_path / "killed").starts}) == 3
    assert "warning" not in said, said
