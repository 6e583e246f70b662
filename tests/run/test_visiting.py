"""What a Run offers for going back: kept checkpoints, skipped steps, indices, forks from a script, and copies."""

import random
import shutil

import numpy as np
import pytest
import torch
from support.runs import (
    assert_identical,
    assert_same_run,
    contents,
    die_at,
    history,
    killed,
    logged,
    points,
    quiet_run,
    resumes_exactly,
    train,
)
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Subset, WeightedRandomSampler

import steadyloop as sl
from steadyloop.errors import NonFiniteError, ResumeError, UsageError
from steadyloop.folder.record import read_record, write_record


def places(folder):
    return [saved.step for saved in sl.read_run(folder).checkpoints if saved.resumable]


def count(folder, steps, die=None, **options):
    with quiet_run(folder, **options) as run:
        run.track(w=(w := torch.zeros(1)))
        for _ in run.steps(steps):
            die_at(run, die)
            w += 1
            run.log(loss=1 / w)


def test_kept_checkpoints_outlast_rotation_and_a_start_without_keep_every(folder):
    killed(count, folder, 30, die=17, keep_every=5, save_every=2, keep=1)
    count(folder, 30, save_every=2, keep=1)
    assert places(folder) == [5, 10, 15, 30]


def test_a_kept_checkpoint_keeps_the_best_weights_and_the_loop_ends_of_its_time(folder, tmp_path):
    def script(folder, **options):
        with quiet_run(folder, minimize="loss", keep=1, **options) as run:
            run.track(w=(w := torch.zeros(1)))
            for _ in range(12):
                for _ in run.steps(3):
                    w += 1
                    run.log(loss=1 / w)
                run.log(after=w)

    script(folder, keep_every=20)
    sl.fork(folder, tmp_path / "fork", 20)
    assert sl.read_run(tmp_path / "fork").load("best")["w"] == 20
    assert places(tmp_path / "fork") == [9, 12, 15, 18, 20]


def test_a_kept_step_between_two_loops_of_an_epoch_gets_its_checkpoint(folder, reference):
    def script(folder, die):
        with quiet_run(folder, keep_every=3, save_every=None) as run:
            run.track(w=(w := torch.zeros(1)))
            for _ in run.epochs(2):
                for _ in range(2):
                    for x, _ in run.batches(sl.Loader(points(6), batch_size=2, shuffle=True)):
                        die_at(run, die)
                        w += x.sum() * torch.rand(())
                    run.log(w=w)
        return w

    resumes_exactly(script, folder, reference, [4, 9])
    assert places(folder) == [3, 6, 9, 12]
    assert [start["step"] for start in sl.read_run(folder).starts] == [0, 3, 9]


def test_thinned_checkpoints_are_dense_of_late_and_the_same_after_kills(folder, reference):
    count(reference, 100, keep="thinned", save_every=1)
    for die in (33, 70):
        killed(count, folder, 100, die, keep="thinned", save_every=1)
    count(folder, 100, keep="thinned", save_every=1)
    assert places(folder) == places(reference) == [1, 64, 80, 88, 96, 98, 99, 100]


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ({"keep": "thin"}, "unless it is 'thinned'"),
        ({"keep_every": 0}, "keep_every must be"),
        ({"skip_steps": [0]}, "the first is 1"),
        ({"skip_steps": "74"}, "the first is 1"),
        ({"skip_steps": [1.5]}, "the first is 1"),
        ({"skip_steps": range(1, 10**12, 2)}, "over 10,000 entries"),
        ({"fork_from": "runs/a"}, "a run's folder and a step"),
    ],
)
def test_a_wrong_option_is_refused_with_the_right_form(folder, option, words):
    with pytest.raises(UsageError, match=words):
        sl.Run(folder, **option)


def batches_seen(folder, die=None, **options):
    seen = {}
    with quiet_run(folder, save_every=2, **options) as run:
        run.track(w=(w := torch.zeros(())))
        for _ in run.epochs(3):
            for x in run.batches(sl.Loader(torch.arange(8.0), batch_size=2, shuffle=True)):
                die_at(run, die)
                seen[run.step + 1] = x.tolist()
                w += x.sum() * torch.rand(())
                run.log(w=w)
    return seen


def test_skipped_steps_count_and_use_up_their_batches(folder, reference):
    skipped = [1, 4, 7, 8, 9, 12]
    whole, seen = batches_seen(reference), batches_seen(folder, skip_steps=[1, np.int64(4), range(7, 10), 12])
    assert seen == {step: batch for step, batch in whole.items() if step not in skipped}
    assert [row["step"] for row in sl.read_run(folder).history if row.get("steadyloop/skipped") == 1] == skipped


def test_a_run_with_skipped_steps_resumes_exactly(folder, reference):
    batches_seen(reference, skip_steps=[3, range(6, 9)])
    for die in (3, 9):
        killed(batches_seen, folder, die, skip_steps=[3, range(6, 9)])
    batches_seen(folder, skip_steps=[3, range(6, 9)])
    assert_same_run(folder, reference)


def test_what_a_script_draws_by_itself_does_not_come_a_step_after_a_skip(folder, reference):
    def draws(folder, **options):
        with quiet_run(folder, **options) as run:
            own = torch.Generator().manual_seed(1), np.random.default_rng(1), random.Random(1), np.random.RandomState(1)
            cycle = sl.Loader(range(100), batch_size=1).cycle()
            run.track(cycle=cycle, **dict(zip("abcd", own, strict=True)))
            return [
                [
                    *(torch.rand(()).item(), np.random.rand(), random.random()),
                    *(torch.rand((), generator=own[0]).item(), *(x.random() for x in own[1:]), next(cycle).item()),
                ]
                for _ in run.steps(6)
            ]

    whole, skipping = draws(reference), draws(folder, skip_steps=[3])
    assert skipping[:2] == whole[:2]
    assert all(bad not in column for bad, column in zip(whole[2], zip(*skipping, strict=True), strict=True))


def test_a_later_skip_is_an_allowed_change_and_an_earlier_one_points_to_rewind(folder, reference, capsys):
    killed(batches_seen, folder, 7, skip_steps=[2])
    before = contents(folder)
    with pytest.raises(ResumeError, match=r"has step 3, which the run has already trained on.*rewind .* --to 2"):
        batches_seen(folder, skip_steps=range(2, 9))
    assert contents(folder) == before
    batches_seen(folder, skip_steps=[7])  # The script need not go on naming the skips of the past.
    assert "skip_steps: [] -> [7]" in capsys.readouterr().err
    assert read_record(folder)["skip_steps"] == [[2, 2], [7, 7]]
    batches_seen(reference, skip_steps=[2, 7])
    assert_same_run(folder, reference)


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(7))


@pytest.mark.parametrize(
    "make",
    [
        lambda: sl.Loader(torch.arange(11), batch_size=4, shuffle=True),
        lambda: sl.Loader(torch.arange(5000), batch_size=2000, shuffle=True, drop_last=True),
        lambda: DataLoader(list(range(11)), batch_size=3, shuffle=True, num_workers=2),
        lambda: DataLoader(torch.arange(11), batch_size=3, sampler=WeightedRandomSampler(torch.ones(11), 200)),
        lambda: DataLoader(list(range(11)), batch_sampler=BatchSampler(np.arange(11)[::-1], 4, False)),
        lambda: sl.Loader(Subset(range(20), range(11)), batch_size=None, shuffle=True),
    ],
)
def test_indices_name_the_samples_of_the_batch_also_after_a_resume(folder, make):
    def script(die):
        with quiet_run(folder, save_every=1) as run:
            assert run.indices is None
            for batch in run.batches(make(), steps=9):
                die_at(run, die)
                assert run.indices == torch.as_tensor(batch).reshape(-1).tolist()
                assert {type(index) for index in run.indices} == {int}
            assert run.indices is None
        return run.step

    killed(script, 5)
    assert script(None) == 9


def test_there_are_no_indices_in_a_stream_or_in_steps_but_a_cycle_has_its_own(folder):
    with quiet_run(folder) as run:
        run.track(cycle=(cycle := sl.Loader(torch.arange(5), batch_size=2, shuffle=True).cycle()))
        assert [run.indices for _ in run.batches(sl.Loader(Numbers(), batch_size=4))] == [None, None]
        for _ in run.steps(5):
            assert (next(cycle).tolist(), run.indices, run.is_scratch) == (cycle.indices, None, False)


def test_a_nan_names_its_step_in_both_numberings_and_the_command_that_explains_it(tmp_path):
    expected = r"at step 74 \(the iteration in which run.step is 73\).*steadyloop explain '.*/my run'"
    with pytest.raises(NonFiniteError, match=expected), quiet_run(tmp_path / "my run") as run:
        for _ in run.steps(100):
            run.log(loss=float("nan") if run.step == 73 else 1.0)


def test_a_fork_from_a_script_equals_its_parent_and_outlives_it(folder, reference, tmp_path):
    train(reference, keep_every=7, maximize="val/acc")
    parent = shutil.copytree(reference, tmp_path / "parent")
    before = contents(parent)
    killed(train, folder, 9, fork_from=(parent, 7), maximize="val/acc")
    assert contents(parent) == before
    shutil.rmtree(parent)
    train(folder, fork_from=(parent, 7), maximize="val/acc")
    assert_same_run(folder, reference)
    assert_identical(sl.read_run(folder).load("best"), sl.read_run(reference).load("best"))
    assert [(x.how, x.step, x.id) for x in sl.read_run(folder).lineage] == [("fork", 7, read_record(reference)["id"])]
    assert read_record(folder)["id"] != read_record(reference)["id"]
    assert sum(start["lost_seconds"] for start in sl.read_run(folder).starts) < 5


@pytest.mark.parametrize("at", [0, 7])
def test_a_forks_first_start_sets_its_config_and_later_ones_are_held_to_that(folder, reference, capsys, at):
    def script(folder, lr, die=None, **options):
        return train(folder, die, {"lr": lr}, lr=lr, **{"save_every": None, **options})

    script(reference, 0.1, keep_every=7)
    killed(script, folder, 0.01, 9, fork_from=(reference, at))  # before it has a checkpoint of its own
    assert "The fork differs from its parent in:\n  lr: 0.1 -> 0.01" in capsys.readouterr().err
    with pytest.raises(ResumeError, match=r"lr: 0\.01 -> 0\.5"):
        script(folder, 0.5, fork_from=(reference, at))
    _, optimizer = script(folder, 0.01, fork_from=(reference, at))
    assert optimizer.param_groups[0]["lr"] == 0.01
    assert sl.read_run(folder).starts[1]["changes"] == ["lr: 0.1 -> 0.01"]
    assert logged(folder, "loss")[: at + 1] == logged(reference, "loss")[: at + 1]
    assert logged(folder, "loss")[at + 1] != logged(reference, "loss")[at + 1]


def test_a_fork_may_end_sooner_than_its_parent(folder, reference):
    count(reference, 30, keep_every=10)
    count(folder, 12, fork_from=(reference, 10))
    assert history(folder) == history(reference)[:12]


def test_fork_from_lists_the_kept_steps_and_never_passes_another_run_off_as_the_fork(folder, reference):
    count(reference, 30, keep_every=10)
    with pytest.raises(ResumeError, match=r"checkpoints at steps 10, 20, 30\..*steadyloop fork"):
        count(folder, 30, fork_from=(reference, 15))
    with pytest.raises(UsageError, match="cannot lie in that folder"):
        count(reference, 30, fork_from=(reference, 10), fresh=True)
    count(folder, 15, fork_from=(reference, 10))
    with pytest.raises(ResumeError, match=r"not forked from .* at step 20"):
        count(folder, 30, fork_from=(reference, 20))
    count(folder, 30, fork_from=(reference, 20), fresh=True)
    assert_same_run(folder, reference)


def test_a_fork_refuses_its_parents_mirror_and_is_restored_from_its_own(folder, reference, tmp_path):
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    count(reference, 30, keep_every=10, mirror=theirs)
    before = contents(theirs)
    sl.fork(reference, tmp_path / "by command", 10)
    for start in (
        lambda: count(folder, 40, fork_from=(reference, 10), mirror=theirs),
        lambda: count(tmp_path / "by command", 40, mirror=theirs),
    ):
        with pytest.raises(UsageError, match="Give the fork a mirror of its own"):
            start()
    count(folder, 20, fork_from=(reference, 10), mirror=ours)
    count(folder, 40, mirror=theirs)  # It has had its first start, so this only warns.
    assert contents(theirs) == before
    shutil.rmtree(folder)
    count(folder, 30, fork_from=(reference, 10), mirror=ours)
    assert [start["step"] for start in sl.read_run(folder).starts] == [0, 10, 20]


def test_a_copy_by_hand_gets_an_id_of_its_own_and_a_moved_run_keeps_its(folder, tmp_path):
    count(folder, 3)
    identity, copy = read_record(folder)["id"], shutil.copytree(folder, tmp_path / "copy")
    (tmp_path / "link").symlink_to(folder)
    count(tmp_path / "link", 5)
    count(copy, 5)
    count(moved := folder.rename(tmp_path / "moved"), 7)
    assert (read_record(moved)["id"], sl.read_run(moved).lineage) == (identity, [])
    assert [(x.how, x.id, x.step) for x in sl.read_run(copy).lineage] == [("copy", identity, 3)]
    assert read_record(copy)["id"] != identity


def test_a_copy_of_a_run_that_did_not_record_its_folder_is_known_by_its_command(folder, tmp_path):
    count(folder, 3)
    record = read_record(folder)
    del record["folder"]
    record["starts"][0] |= {"cwd": str(tmp_path), "command": ["python", "train.py", f"--out={folder.name}"]}
    write_record(folder, record)
    copy = shutil.copytree(folder, tmp_path / "copy")
    for one in (folder, copy):
        count(one, 5)
    assert read_record(folder)["id"] == record["id"] != read_record(copy)["id"]
