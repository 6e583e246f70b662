"""What Hydra's directories and containers do to a run."""

from pathlib import Path

import pytest
from support.processes import command, run_to_end

import steadyloop as sl

pytestmark = pytest.mark.usefixtures("preloaded")


@pytest.mark.parametrize(
    ("arguments", "setting"),
    [
        (["hydra.job.chdir=true"], "hydra.run.dir"),
        (["--multirun", "hydra.job.chdir=true"], "hydra.sweep.dir"),
        (["hydra.job.chdir=false"], None),
    ],
)
def test_a_folder_that_hydra_names_after_the_time_gets_a_warning(arguments, setting):
    output = " ".join(run_to_end(command("hydra_job.py", *arguments)).split())
    assert f"Set {setting} to a fixed path" in output if setting else "names after the time" not in output


def test_a_run_records_the_directory_that_hydra_has_left():
    output = run_to_end(command("hydra_job.py", "hydra.job.chdir=true", "hydra.run.dir=fixed"))
    assert "Hydra names" not in output
    assert sl.read_run("fixed/run").starts[0]["cwd"] == str(Path.cwd())


def test_a_scheduler_that_holds_a_list_of_the_config_resumes_exactly():
    verdict = sl.verify(command("hydra_job.py", "milestones=[2]"), 3)
    assert verdict, verdict
