"""Whatever a run folder holds, each way into it gives a value or one of our errors.

Never another exception, a hang, a path outside the folder, or a huge allocation: `sandbox.py` watches for all four.
"""

import pytest
from fuzz.campaign import cases
from fuzz.edits import Swap, expansions, spoilings, swaps
from hypothesis import given
from hypothesis import strategies as st

ALL = ("readers", "pages", "resume")
OBJECTS = [f"last/{name}.json" for name in ("model", "opt", "schedule", "ema", "stepper", "extra", "generator")]
PLACES = [
    *("run.json", "metrics.jsonl", "log.txt", ".lock", "code.patch", "media", "media/9", "media/15"),
    *("last/", "best/", "last/manifest.json", "last/model.safetensors", "last/ending"),
]


@pytest.mark.parametrize("run", ["killed", "sharded", "finished"])
def test_a_folder_that_is_not_spoilt_gets_through_every_door(sandbox, run):
    answer = sandbox.ask(run, [], ["parts", *ALL])
    assert not answer["faults"]
    assert answer["values"].count(False) == (0 if run == "killed" else 2)  # They have no best weights and no EMA.


def test_the_sandbox_notices_each_broken_promise_even_behind_one_of_our_errors(sandbox):
    faults = sandbox.ask("sharded", [Swap("run.json", "link")], ["misbehaving"])["faults"]
    faults += sandbox.ask("sharded", [], ["spinning"], cpu_seconds=0.05)["faults"]
    kinds = ["another exception", *["a huge allocation"] * 2, "a path outside the folder", "a hang or a crash"]
    assert [fault.partition(":")[0] for fault in faults] == kinds


@pytest.mark.parametrize("run", ["sharded", "finished"])
@cases(4)
@given(data=st.data())
def test_the_record(sandbox, run, data):
    sandbox.survives(run, data.draw(spoilings(run, ["run.json"])), *ALL)


@cases(6)
@given(edits=spoilings("killed", ["metrics.jsonl"]))
def test_the_history(sandbox, edits):
    sandbox.survives("killed", edits, *ALL)


@cases(10)
@given(edits=spoilings("killed", ["last/manifest.json"], ("meta",)) | spoilings("killed", ["best/manifest.json"]))
def test_the_manifest(sandbox, edits):
    sandbox.survives("killed", edits, *ALL)


@cases(6)
@given(edits=spoilings("finished", ["last/manifest.json", "last/ending/manifest.json"], ("meta",)))
def test_the_end_of_a_finished_run(sandbox, edits):
    sandbox.survives("finished", edits, *ALL)


@cases(10)
@given(edits=spoilings("killed", OBJECTS) | st.tuples(expansions("killed", ["last/model", "last/opt", "last/ema"])))
def test_the_states_of_objects(sandbox, edits):
    sandbox.survives("killed", edits, "readers", "resume")


@cases(10)
@given(
    edits=st.one_of(
        spoilings("killed", ["last/@run.json"], ("value",)),
        *(spoilings("killed", ["last/@run.json"], ("value", key)) for key in ("random", "extras")),
        spoilings("killed", ["last/@gradients.json"]),
    )
)
def test_the_rest_that_a_resume_needs(sandbox, edits):
    sandbox.survives("killed", edits, "readers", "resume")


@cases(12)
@given(edits=spoilings("sharded", [f"last/{name}.json" for name in ("model", "model@1", "opt", "opt@1")]))
def test_the_pieces_of_sharded_tensors(sandbox, edits):
    sandbox.survives("sharded", edits, "readers", "resume")


@cases(60)
@given(edits=spoilings("killed", ["last/@run.json", "last/@run.safetensors", "last/manifest.json"]))
def test_the_encoding_and_the_headers_of_tensor_files(sandbox, edits):
    sandbox.survives("killed", edits, "parts")


@cases(10)
@given(edit=swaps(PLACES))
def test_links_pipes_and_folders_in_the_place_of_files(sandbox, edit):
    sandbox.survives("killed", [edit], *ALL)
