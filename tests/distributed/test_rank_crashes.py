"""Kill a random rank again and again, with BatchNorm, dropout and several gradient buckets."""

import random
import time

import pytest
from support.processes import command, outputs_of, read_until, run_ranks, run_to_end, started_ranks, torchrun
from support.runs import assert_identical, assert_same_run

import steadyloop as sl


@pytest.mark.parametrize(("count", "options"), [(2, []), (3, []), (2, ["--shard"])], ids=["2", "3", "2 sharded"])
def test_a_job_whose_ranks_are_killed_equals_the_unbroken_one(folder, reference, pytestconfig, count, options):
    kills, chance = max(2, pytestconfig.getoption("kills") // 2), random.Random(count)
    options = ["--epochs", 2 + 2 * kills, "--workers", 0, *options]
    run_ranks(count, command("crash_me.py", reference, *options))
    for _ in range(kills):
        with started_ranks(count, command("crash_me.py", folder, *options)) as processes:
            assert read_until(processes[0], "step ", chance.randint(7, 14))
            time.sleep(chance.random() * 0.01)
            chance.choice(processes).kill()
            outputs_of(processes)
            assert all(process.returncode != 0 for process in processes)
    run_ranks(count, command("crash_me.py", folder, *options))
    assert_same_run(folder, reference)
    assert_identical(sl.read_run(folder).load("best"), sl.read_run(reference).load("best"))
    assert sl.read_run(folder).starts[-1]["step"] > 0


def test_torchrun_restarts_a_job_that_lost_a_rank_and_it_ends_the_same(folder, reference):
    options = ["--epochs", 3, "--workers", 1]
    run_ranks(2, command("crash_me.py", reference, *options))
    dying = command("crash_me.py", folder, *options, "--die-once-at", 14)
    run_to_end(torchrun(2, dying, "--max-restarts=1", forked=False))
    assert_same_run(folder, reference)
    assert [start["step"] > 0 for start in sl.read_run(folder).starts] == [False, True]
