"""Kill a real process at random moments until it finishes. `pytest --kills 200` does it more often."""

import random
import signal
import time

import pytest
from support.processes import command, read_until, run_to_end, started
from support.runs import assert_identical, assert_same_run

import steadyloop as sl


def test_a_run_that_is_killed_again_and_again_equals_the_unbroken_one(folder, reference, pytestconfig):
    kills, chance = pytestconfig.getoption("kills"), random.Random(0)
    epochs = 2 + 2 * kills
    run_to_end(command("crash_me.py", reference, "--epochs", epochs))
    for _ in range(kills):
        arguments = command("crash_me.py", folder, "--epochs", epochs, "--workers", chance.randrange(3))
        with started(arguments, forked=False) as process:
            if chance.random() < 0.25:  # in the start-up, the replay or the cutting back
                assert read_until(process, "Resuming" if (folder / "checkpoints").exists() else "starting")
            else:
                assert read_until(process, "step ", chance.randint(8, 14))  # By then a new checkpoint is whole.
            time.sleep(chance.random() * 0.01)
            process.kill()  # The workers are left to find out by themselves.
            assert process.wait() == -signal.SIGKILL
        if (folder / "run.json").exists():
            assert sl.read_run(folder).status == "crashed"
    run_to_end(command("crash_me.py", folder, "--epochs", epochs))
    assert_same_run(folder, reference)
    assert_identical(sl.read_run(folder).load("best"), sl.read_run(reference).load("best"))
    assert len({start["step"] for start in sl.read_run(folder).starts}) > kills / 2


@pytest.mark.parametrize("context", ["spawn", "forkserver"])
def test_a_run_started_with_forked_workers_ends_the_same_with_other_ones(folder, reference, context):
    run_to_end(command("crash_me.py", reference, "--epochs", 3))
    with started(command("crash_me.py", folder, "--epochs", 3)) as process:
        assert read_until(process, "step ", 8)
    run_to_end(command("crash_me.py", folder, "--epochs", 3, "--context", context))
    assert_same_run(folder, reference)
