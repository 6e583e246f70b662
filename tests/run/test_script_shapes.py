"""Whatever the shape of a script, and wherever it dies, the resumed run equals the unbroken one."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.runs import Killed, assert_identical, assert_same_run
from support.shape_strategies import scripts
from support.shapes import execute

import steadyloop as sl


@pytest.mark.filterwarnings("ignore:Detected call of")
@settings(max_examples=120, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    stages=scripts,
    deaths=st.lists(st.integers(1, 14), min_size=1, max_size=4),
    save_every=st.integers(1, 4),
    keep=st.integers(1, 2),
    watch=st.booleans(),
    reseed=st.booleans(),
    starts=st.booleans(),
)
def test_a_resumed_script_always_equals_the_unbroken_one(stages, deaths, save_every, keep, watch, reseed, starts):
    options = {"keep": keep, "reseed": reseed, "starts": starts} | (
        {"minimize": "val/loss", "patience": 3} if watch else {}
    )
    with tempfile.TemporaryDirectory() as name:
        unbroken, resumed = Path(name, "unbroken"), Path(name, "resumed")
        expected = execute(unbroken, stages, None, save_every=None, **options)
        for die in deaths:
            try:
                execute(resumed, stages, die, save_every=save_every, **options)
            except Killed:
                continue
        for _ in range(2):  # The second time it has finished already.
            assert_identical(execute(resumed, stages, None, save_every=save_every, **options), expected)
            assert_same_run(resumed, unbroken)
        if any(saved.best for saved in sl.read_run(unbroken).checkpoints):
            assert_identical(sl.read_run(resumed).load("best"), sl.read_run(unbroken).load("best"))
