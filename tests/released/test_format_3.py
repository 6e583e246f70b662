"""A run folder of format 3 opens whole, and ends with the bits that its release gave."""

import shutil
import sys
from pathlib import Path

from released import in_pieces, own_seeding
from support.processes import run_to_end
from support.runs import assert_same_run

import steadyloop as sl

FOLDERS = Path(__file__).parent / "format-3"


def test_a_run_that_seeds_itself_and_has_changed_its_batch_size_resumes_to_the_same_bits(folder):
    shutil.copytree(FOLDERS / "own-seeding", folder)
    assert not sl.check_run(folder).problems
    run_to_end([sys.executable, own_seeding.__file__, str(folder), "1"])
    assert [start["step"] for start in sl.read_run(folder).starts] == [0, 8, 12]
    assert [(row["step"], row["test/acc"]) for row in sl.read_run(folder).attached] == [(12, 0.5)]
    assert_same_run(folder, FOLDERS / "own-seeding-unbroken")


def test_a_run_in_pieces_of_three_ranks_resumes_in_one_process_to_the_bits_that_two_gave(folder):
    shutil.copytree(FOLDERS / "pieces", folder)
    assert not sl.check_run(folder).problems
    run_to_end([sys.executable, in_pieces.__file__, str(folder)])
    assert [(start["step"], start["world_size"]) for start in sl.read_run(folder).starts] == [(0, 3), (4, 1)]
    assert_same_run(folder, FOLDERS / "pieces-unbroken")
