import json

import pytest
from support import classic_cases
from support.classic_cases import assert_matches, cases
from support.processes import command, free_port, run_ranks

SYNCS = ("SmoothedValue.synchronize_between_processes", "MetricLogger.synchronize_between_processes")
UPDATES = [[[2.0, 1]], [[6.0, 3]]]
SCENARIOS = {
    "again": {"updates_per_rank": UPDATES, "calls": 2, "rounds": 3},
    "reset": {"updates_per_rank": UPDATES, "calls": 1, "rounds": 2, "reset": True},
    "idle": {"updates_per_rank": [[[2.0, 0.5]], []], "calls": 1},
    "names": {"update_per_rank": [{"a": 1, "b": 10}, {"b": 30, "a": 3, "c": 7}], "calls": 2},
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    contract = json.loads(classic_cases.FILE.read_text())["cases"] if classic_cases.FILE.exists() else []
    scenarios = SCENARIOS | {case["id"]: case["inputs"] for case in contract if case["name"] in SYNCS}
    (folder / "scenarios.json").write_text(json.dumps(scenarios))
    outputs = run_ranks(2, command("classic_on_ranks.py", folder, free_port() - 12350), CUDA_VISIBLE_DEVICES="")
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    found = {name: [rank[name] for rank in ranks] for name in ranks[0]}
    return found | {"outputs": outputs, "log": (folder / "train.log").read_text()}


@cases(*SYNCS)
def test_synchronizing_meets_the_contract(case, job):
    assert_matches(job[case["id"]], case["expected"])


@pytest.mark.parametrize(
    ("name", "count", "total"), [("again", 12, 60.0), ("reset", 4, 20.0), ("idle", 0.5, 1.0)], ids=str
)
def test_each_update_counts_once_however_often_ranks_synchronize(job, name, count, total):
    assert [(meter["count"], meter["total"]) for meter in job[name]] == [(count, total)] * 2


def test_meters_are_pooled_by_name(job):
    assert job["names"] == [{"a": 2, "b": 20, "c": 7}] * 2


def test_ranks_join_over_gloo_and_only_the_first_prints(job):
    assert job["queries"] == [[True, 2, 0, True], [True, 2, 1, False]]
    assert [(args["gpu"], args["dist_backend"]) for args in job["args"]] == [(0, "gloo"), (1, "gloo")]
    assert ["Averaged stats" in output for output in job["outputs"]] == [True, False]
    assert ["is done" in output for output in job["outputs"]] == [True, False]


def test_a_deit_script_learns_and_its_ranks_agree(job):
    first, second = job["deit"]
    assert first == second
    assert first[-1]["loss"] < first[0]["loss"] / 2
    assert first[-1]["acc1"] > 0.9


def test_a_label_correction_script_learns_while_one_rank_evaluates(job):
    history = job["mlc"][0]
    assert history[0] < 0.6 < 0.85 < history[-1]
    assert len(job["log"].splitlines()) == 9
