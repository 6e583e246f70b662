import sys

import pytest
from support.runs import quiet_run

import steadyloop as sl


def end_of(folder):
    return sl.read_run(folder).starts[-1]["end"]


@pytest.mark.parametrize(("code", "status"), [(0, "stopped"), (None, "stopped"), (1, "failed"), ("no data", "failed")])
def test_sys_exit_stops_a_run_or_fails_it_by_its_code_and_the_run_can_be_continued(tmp_path, code, status):
    def script(leaves):
        with quiet_run(tmp_path, save_every=2) as run:
            for step in run.steps(5):
                if leaves and step == 3:
                    sys.exit(code)
                run.log(x=step)

    with pytest.raises(SystemExit) as stop:
        script(True)
    assert (stop.value.code, sl.read_run(tmp_path).status) == (code, status)
    assert (f"SystemExit: {code}" in end_of(tmp_path).get("error", "")) == (status == "failed")
    script(False)
    assert [row["x"] for row in sl.read_run(tmp_path).history] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("logs_first", "step"), [(False, 4), (True, 5)])
def test_after_an_exception_the_recorded_step_is_the_last_of_the_history(tmp_path, logs_first, step):
    with pytest.raises(KeyError), quiet_run(tmp_path) as run:
        for _ in run.epochs(3):
            for _ in run.steps(3):
                if logs_first or run.step < 4:
                    run.log(x=1)
                if run.step == 4:
                    raise KeyError
    assert end_of(tmp_path)["step"] == sl.read_run(tmp_path).history[-1]["step"] == step


def test_an_iteration_left_by_break_counts_once_the_script_has_gone_on(tmp_path):
    with pytest.raises(KeyError), quiet_run(tmp_path) as run:
        for _ in run.steps():
            break
        run.save()
        raise KeyError
    assert end_of(tmp_path)["step"] == sl.read_run(tmp_path).checkpoints[-1].step == 1
