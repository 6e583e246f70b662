"""Kill a random rank again and again, with BatchNorm, dropout and several gradient buckets."""

import random

import pytest
from support import killing
from support.processes import command, run_ranks, run_to_end, torchrun
from support.runs import assert_same_run

import steadyloop as sl


@pytest.mark.parametrize(("count", "shard"), [(2, False), (3, False), (2, True)], ids=["2", "3", "2 sharded"])
def test_a_job_whose_ranks_are_killed_equals_the_unbroken_one(folder, reference, pytestconfig, count, shard):
    kills, chance = max(2, pytestconfig.getoption("kills") // 2), random.Random(count)
    job = killing.Job(count, epochs=1 + kills // 2, shard=shard)
    # With no launcher, the other ranks must end by themselves, and with an error.
    first = killing.Kill(8, chance.randrange(count), chance.random() * 0.01, others_after=None)
    killing.assert_survives(job, folder, reference, [(first, ()), *killing.random_plan(job, count, kills - 1)])


def test_torchrun_restarts_a_job_that_lost_a_rank_and_it_ends_the_same(folder, reference):
    options = ["--epochs", 3, "--workers", 1]
    run_ranks(2, command("crash_me.py", reference, *options))
    dying = command("crash_me.py", folder, *options, "--die-once-at", 14)
    run_to_end(torchrun(2, dying, "--max-restarts=1", forked=False))
    assert_same_run(folder, reference)
    assert [start["step"] > 0 for start in sl.read_run(folder).starts] == [False, True]
