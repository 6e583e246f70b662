"""Kill a real process that trains on the GPU, in the middle of two epochs, and start it again."""

import signal

import pytest
import torch
import torch.distributed as dist
from support import gpu
from support.pieces import move
from support.processes import command, outputs_of, run_ranks, started_ranks
from support.runs import assert_identical, assert_same_run

import steadyloop as sl

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("scripts")]


@pytest.fixture
def assert_resumes_exactly(folder, reference):
    def check(options, ranks=1, kills=(7,)):
        run_ranks(ranks, command("on_gpu.py", reference, *options))
        for step in kills:
            with started_ranks(ranks, command("on_gpu.py", folder, *options, "--die-at", step)) as processes:
                [output] = outputs_of(processes[-1:])  # The others are then ended, as a launcher would.
                assert processes[-1].returncode == -signal.SIGKILL, output
        run_ranks(ranks, command("on_gpu.py", folder, *options))
        starts = sl.read_run(folder).starts
        assert [start["step"] > 0 for start in starts] == [False] + [True] * len(kills)
        assert all(start["device"].startswith("cuda") and start["world_size"] == ranks for start in starts)
        assert_same_run(folder, reference)
        assert_identical(sl.read_run(folder).load("best"), sl.read_run(reference).load("best"))

    return check


def shares_one_card():
    """NCCL, which `Run` would choose, refuses two ranks on one GPU. The pretend GPU has only gloo."""
    return gpu.REAL and torch.cuda.device_count() == 1


def test_one_process_with_a_worker_resumes_exactly(assert_resumes_exactly):
    assert_resumes_exactly(["--workers", 1], kills=(7, 13))


@pytest.mark.parametrize(
    "options", ["--model lstm --rnn-dropout 0.3 --workers 1", "--model gru", "--model attention --precision bf16"]
)
def test_recurrent_layers_and_attention_resume_exactly(assert_resumes_exactly, options):
    assert_resumes_exactly(options.split())


def test_convolutions_with_a_loss_scale_resume_exactly(assert_resumes_exactly):
    assert_resumes_exactly(["--precision", "fp16"])


def test_two_ranks_under_ddp_resume_exactly(assert_resumes_exactly):
    assert_resumes_exactly(["--group", "gloo"] if shares_one_card() else [], ranks=2)


@pytest.mark.parametrize("scenario", ["halves", "vision"])
def test_pieces_keep_their_bits_when_kills_move_them_between_process_counts(folder, reference, scenario):
    group = {"GROUP": "gloo"} if gpu.REAL and torch.cuda.device_count() < 4 else {}
    run_ranks(1, command("in_pieces.py", reference, scenario))
    move(folder, scenario, [(1, 6), (3, 10), (4, 14), (2, "")] if scenario == "halves" else [(3, 6), (2, "")], **group)
    assert all(start["device"].startswith("cuda") for start in sl.read_run(folder / scenario).starts)
    assert_same_run(folder / scenario, reference / scenario)


def test_two_ranks_under_fsdp2_resume_exactly(assert_resumes_exactly):
    if shares_one_card():
        pytest.skip("needs two GPUs")
    assert_resumes_exactly(["--shard"], ranks=2)


@pytest.mark.parametrize("options", [[], ["--shard"]], ids=["DDP", "FSDP2"])
def test_one_rank_in_a_group_of_the_script_resumes_exactly(assert_resumes_exactly, options):
    assert_resumes_exactly(["--group", "nccl" if dist.is_nccl_available() else "gloo", *options])


@pytest.mark.real_gpu
def test_a_compiled_model_resumes_exactly(assert_resumes_exactly, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")  # A pool would outlive the kill, and hold the output open.
    assert_resumes_exactly(["--compile"])


@pytest.mark.real_gpu
@pytest.mark.parametrize("captured", ["model", "step"])
def test_a_cuda_graph_resumes_exactly(assert_resumes_exactly, captured):
    assert_resumes_exactly(["--graph", captured])


@pytest.mark.real_gpu
def test_a_loop_on_a_side_stream_that_lags_resumes_exactly(assert_resumes_exactly):
    assert_resumes_exactly(["--side-stream"])
