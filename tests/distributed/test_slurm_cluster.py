"""Jobs on a real one-node cluster. SLURM counts time limits in minutes, so these run only on request."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from support.processes import SCRIPTS, run_to_end
from support.runs import assert_same_run

import steadyloop as sl

pytestmark = pytest.mark.skipif(
    os.environ.get("STEADYLOOP_TEST_SLURM") != "1",
    reason="takes minutes and needs slurm-wlm and munge: set STEADYLOOP_TEST_SLURM=1",
)

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def slurm():
    """Runs a command against the cluster, and returns its output."""
    # pytest's own folders can be too deep for a socket.
    with tempfile.TemporaryDirectory(prefix="slurm") as home:
        ours = ("SLURM", "SBATCH_", "SRUN_", "SALLOC_", "SQUEUE_")
        env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        env |= {"SLURM_CONF": f"{home}/slurm.conf", "PATH": f"{Path(sys.executable).parent}:{env['PATH']}"}
        subprocess.run([ROOT / "scripts/slurm-cluster", "start", home], check=True)
        try:
            yield lambda *arguments, **options: run_to_end(list(map(str, arguments)), env=env, **options)
        finally:
            subprocess.run([ROOT / "scripts/slurm-cluster", "stop", home], check=True)


def wait_for_an_empty_queue(slurm):
    deadline = time.monotonic() + 300
    while queue := slurm("squeue", "--noheader"):
        assert time.monotonic() < deadline, queue
        time.sleep(1)


def test_a_job_that_meets_its_time_limit_is_requeued_and_ends_as_an_unbroken_one(slurm, folder, reference, tmp_path):
    script = SCRIPTS / "outlast_limit.py"
    # With the example's warning 120 seconds ahead, the signal comes within a minute. The script would sleep for 160.
    options = ("--parsable", "--time=3", "--cpus-per-task=1")
    job = slurm("sbatch", *options, ROOT / "examples/train.sbatch", script, folder, 2, cwd=tmp_path).strip()
    slurm("torchrun", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1", script, reference)
    wait_for_an_empty_queue(slurm)

    output = (tmp_path / f"train-{job}.out").read_text()
    print(output)
    assert {"JobState=COMPLETED", "Restarts=1", "ExitCode=0:0"} <= set(slurm("scontrol", "show", "job", job).split())
    assert output.count("rank 0 of 2") == output.count("rank 1 of 2") == 2
    assert output.count(f"Requeued SLURM job {job}.") == 1
    assert "Traceback" not in output
    _, resumed = sl.read_run(folder).starts
    assert 0 < resumed["step"] < 80
    assert_same_run(folder, reference)


def test_only_the_tasks_of_an_srun_count_as_several_processes(slurm, tmp_path):
    (tmp_path / "show.py").write_text(
        "import sys\n"
        "from steadyloop.distributed.launch import detect\n"
        "launch = detect()\n"
        "with open('seen', 'a') as seen:\n"
        "    print(sys.argv[1], launch and launch.rank, file=seen)\n"
    )
    # The prompt of an interactive job, an srun typed there, and a batch job that inherits that prompt's variables.
    typed = (
        '[ "$SLURM_PROCID" = 0 ] || exit 0; python show.py prompt; srun --overlap -n2 python show.py nested; '
        "sbatch -n2 --wrap 'python show.py batch; srun python show.py step'"
    )
    srun = shlex.join(["srun", "-n2", "--pty", "bash", "-c", typed])
    slurm("script", "-qec", srun, os.devnull, cwd=tmp_path, stdin=subprocess.DEVNULL)  # --pty needs a terminal.
    wait_for_an_empty_queue(slurm)
    seen = sorted((tmp_path / "seen").read_text().splitlines())
    assert seen == ["batch None", "nested 0", "nested 1", "prompt None", "step 0", "step 1"]
