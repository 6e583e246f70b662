"""Kill a real process until it finishes. `pytest --kills 200` does it more often, and benchmarks/kills.py far more."""

import pytest
from support import killing
from support.killing import Case, Job, Kill
from support.processes import SCRIPTS, command, read_until, run_to_end, started
from support.runs import assert_same_run


def test_a_run_that_is_killed_again_and_again_equals_the_unbroken_one(folder, reference, pytestconfig):
    kills = pytestconfig.getoption("kills")
    job = Job(epochs=2 + kills // 2)
    plan = [
        (Kill(8, operation="write", skip=4, moment="within"), ("--workers", 2)),
        (Kill("resume", operation="rename", moment="before"), ()),
        (Kill(2, operation="delete", skip=3), ()),
        *killing.random_plan(job, 0, kills),
    ]
    # The unbroken run is a new interpreter, with another hash seed than the forks.
    tally = killing.assert_survives(job, folder, reference, plan, forked=False)
    assert {"within write", "before rename", "after delete"} <= set(tally.under("kind"))


@pytest.mark.parametrize("context", ["spawn", "forkserver"])
def test_a_run_started_with_forked_workers_ends_the_same_with_other_ones(folder, reference, context):
    run_to_end(command("crash_me.py", reference, "--epochs", 3))
    with started(command("crash_me.py", folder, "--epochs", 3)) as process:
        assert read_until(process, "step ", 8)
    run_to_end(command("crash_me.py", folder, "--epochs", 3, "--context", context))
    assert_same_run(folder, reference)


PLANTED = {
    "other data": "if resumed: crash_me.Augmented.__getitem__ = lambda self, index: read(self, 0)",
    "a checkpoint dropped at the start": "if resumed: shutil.rmtree(max(folder.glob('checkpoints/*[0-9]')))",
    "checkpoints damaged at the kill": """
die = tripwire.Tripwire._die
tripwire.Tripwire._die = lambda *given: [*(os.truncate(x, 9) for x in folder.glob('*/*/*.safetensors')), die(*given)]
""",
    "a batch with a process id that nothing uses": """
crash_me.Augmented.__getitem__ = lambda self, index: (*read(self, index), os.getpid())
batches, score = sl.Run.batches, crash_me.score
sl.Run.batches = lambda run, loader: (batch[:2] for batch in batches(run, loader))
crash_me.score = lambda model, batch: score(model, batch[:2])
""",
}
AROUND = f"""
import os, pathlib, shutil, sys
sys.path.append({str(SCRIPTS)!r})
import crash_me, crash_on_cue, steadyloop as sl, tripwire
folder, read = pathlib.Path(sys.argv[2]), crash_me.Augmented.__getitem__
resumed = folder.exists()
{{}}
crash_on_cue.main()
"""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    killing.run_unbroken(Job(epochs=1), folder := tmp_path_factory.mktemp("unbroken") / "run")
    return folder


@pytest.mark.parametrize(
    ("planted", "expected"),
    [
        ("other data", {killing.DIFFERENT}),
        ("a checkpoint dropped at the start", {killing.LOST}),
        ("checkpoints damaged at the kill", {killing.LOST, killing.FAILED}),
        ("a batch with a process id that nothing uses", {killing.FALSE_ALARM}),
    ],
)
def test_the_harness_finds_a_planted_fault(tmp_path, folder, unbroken, planted, expected):
    (script := tmp_path / "planted.py").write_text(AROUND.format(PLANTED[planted]))
    plan = [(Kill(9, operation="rename", moment="before"), ("--save-every", 2))]
    tally = Case(Job(epochs=1, script=script), folder, unbroken).run(plan)
    assert tally.kills == 1
    assert {kind for kind, *_ in tally.faults} == expected, tally.faults
