"""Sweeps under kills, signals, several workers and several ranks."""

import functools
import itertools
import os
import signal
import sys

import optuna
import pytest
import torch
import torch.nn.functional as F
from support.sweeps import (
    descend,
    die,
    ends_of,
    exit_codes,
    forked,
    history,
    note,
    notes,
    number_of,
    on_two_ranks,
    quick,
    states,
    study_of,
    until,
    work,
)

import steadyloop as sl
from steadyloop.recipes import image
from steadyloop.tuning import attempt, summary
from steadyloop.tuning.summary import read_sweep

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="forks, which CUDA forbids"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]
KILLED = -signal.SIGKILL


@pytest.fixture(scope="module", autouse=True)
def import_once_before_the_forks():
    torch.optim.Adam([torch.zeros(1)])
    optuna.storages.RDBStorage("sqlite://").engine.dispose()


def stopping(how, trial, epoch):
    return functools.partial(
        descend, at_epoch=lambda run: (number_of(run.folder), run.epoch) == (trial, epoch) and how()
    )


def test_a_killed_trial_continues_from_its_checkpoint_with_its_own_parameters(folder, reference):
    assert exit_codes(lambda: work(stopping(die, 2, 2), folder, 4)) == [KILLED]
    assert states(folder) == ["finished", "finished", "waiting"]
    seen = []
    result = work(
        functools.partial(descend, at_epoch=lambda run: seen.append((number_of(run.folder), run.epoch))), folder, 4
    )
    assert seen[0] in [(2, 1), (2, 2)]  # The last save may have been under way.
    assert states(folder) == ["finished"] * 4
    for trial, unbroken in zip(result.trials, work(descend, reference, 4).trials, strict=True):
        assert (trial.params, trial.value) == (unbroken.params, unbroken.value)
        assert history(trial.folder) == history(unbroken.folder)
    assert study_of(folder).trials[2].intermediate_values == study_of(reference).trials[2].intermediate_values


def test_a_silent_live_trial_is_left_alone_and_a_waiting_worker_takes_it_once_it_dies(folder, tmp_path):
    def hang(params, trial):
        note(tmp_path / "hanging")
        signal.pause()

    with forked(lambda: work(hang, folder, 3)) as [slow]:
        until((tmp_path / "hanging").exists)
        assert not work(quick, folder, 3).done
        assert states(folder) == ["running", "finished", "finished"]
        with forked(lambda: work(quick, folder, 3, wait=True)) as waiting:
            waiting[0].join(0.5)
            assert waiting[0].is_alive()
            slow.kill()
            assert ends_of(waiting) == [0]
    assert states(folder) == ["finished"] * 3


@pytest.mark.parametrize(("workers", "trials", "database"), [(8, 16, False), (4, 6, True)])
def test_workers_that_start_at_once_share_one_study_and_never_a_point(folder, tmp_path, workers, trials, database):
    url = f"sqlite:///{tmp_path / 'study.db'}" if database else None

    def train(params, trial):
        note(tmp_path / "calls", number_of(trial), os.getpid())
        until(lambda: len(notes(tmp_path / "calls")) >= workers)
        quick(params, trial)

    sampler = optuna.samplers.RandomSampler(seed=0) if database else "tpe"
    assert exit_codes(*[lambda: work(train, folder, trials, storage=url, sampler=sampler)] * workers) == [0] * workers
    assert sorted(number for number, _ in notes(tmp_path / "calls")) == list(range(trials))
    study = optuna.load_study(study_name=None, storage=url) if database else study_of(folder)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE"] * trials
    assert len({trial.params["x"] for trial in study.trials}) == trials
    assert [(t.params, t.value) for t in study.trials] == [(t.params, t.value) for t in read_sweep(folder).trials]


def test_a_kill_after_any_write_of_the_sweep_changes_nothing(tmp_path, reference):
    expected = [(trial.params, trial.value) for trial in work(quick, reference, 2).trials]

    def die_after(writes, folder):
        count, backend = itertools.count(1), optuna.storages.journal.JournalFileBackend

        def deadly(write):
            return lambda *arguments: (write(*arguments), next(count) == writes and die())

        summary.store, backend.append_logs = deadly(summary.store), deadly(backend.append_logs)
        work(quick, folder, 2)

    for writes in itertools.count(1):
        folder = tmp_path / str(writes)
        if (codes := exit_codes(functools.partial(die_after, writes, folder))) == [0]:
            break
        assert codes == [KILLED]
        with (folder / "study.journal").open("a") as journal:
            journal.write('{"op_code":4,"wor')  # as from a kill within the next write
        result = work(quick, folder, 2)
        assert [(trial.params, trial.value) for trial in result.trials] == expected
        assert [(trial.params, trial.value) for trial in study_of(folder).trials] == expected
        assert result.best_config.exists()
    assert writes > 10


def test_a_trial_that_keeps_killing_its_worker_is_given_up(folder):
    def train(params, trial):
        die() if number_of(trial) == 0 else quick(params, trial)

    assert [exit_codes(lambda: work(train, folder, 2)) for _ in range(4)] == [[KILLED]] * 3 + [[0]]
    assert states(folder) == ["failed", "finished"]
    assert "died 3 times" in read_sweep(folder).trials[0].error


def test_a_trial_that_progresses_between_kills_is_not_given_up(folder):
    def die_once_saved(run, epoch):
        if run.epoch == epoch:
            sl.read_run(run.folder)  # waits for the save
            die()

    for epoch in (1, 2):
        train = functools.partial(descend, at_epoch=functools.partial(die_once_saved, epoch=epoch))
        assert exit_codes(functools.partial(work, train, folder, 1, tries=1)) == [KILLED]
    assert work(descend, folder, 1, tries=1).trials[0].state == "finished"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("inside_run", [True, False])
def test_a_signal_stops_the_sweep_and_does_not_count_against_the_trial(folder, number, inside_run):
    def send(*_):
        signal.raise_signal(number)

    assert exit_codes(lambda: work(stopping(send, 0, 0) if inside_run else send, folder, 2, tries=1)) == [128 + number]
    assert states(folder) == ["waiting"]
    work(descend, folder, 2, tries=1)
    assert states(folder) == ["finished"] * 2


class PruneFirstTrial(optuna.pruners.BasePruner):
    def prune(self, study, trial):
        return trial.number == 0 and trial.last_step == 1


def test_ranks_share_parameters_are_pruned_together_and_go_on_after_a_failure(folder, tmp_path):
    def train(params, trial):
        with sl.Run(trial, params, minimize="gap", progress=False) as run:
            model = run.parallel(torch.nn.Linear(1, 1))
            run.track(model=model)
            for epoch in run.epochs(3):
                model(torch.ones(1, 1)).sum().backward()
                if number_of(trial) == 1:
                    raise RuntimeError("too wide")
                note(tmp_path / f"rank{run.rank}", number_of(trial), epoch, params["x"])
                run.log(gap=params["x"] + run.rank)

    assert on_two_ranks(lambda: work(train, folder, 3, pruner=PruneFirstTrial())) == [0, 0]
    assert notes(tmp_path / "rank0") == notes(tmp_path / "rank1")
    assert [seen[:2] for seen in notes(tmp_path / "rank0")] == [[0, 0], [0, 1], [2, 0], [2, 1], [2, 2]]
    assert [trial.state.name for trial in study_of(folder).trials] == ["PRUNED", "FAIL", "COMPLETE"]
    best = read_sweep(folder).best
    assert best.value == pytest.approx(best.params["x"] + 0.5)


def test_the_death_of_one_rank_does_not_fail_the_trial(folder):
    codes = on_two_ranks(lambda: work(stopping(lambda: sl.rank() == 1 and die(), 0, 2), folder, 1))
    assert codes == [1, KILLED]
    assert states(folder) == ["waiting"]
    assert on_two_ranks(lambda: work(descend, folder, 1)) == [0, 0]
    assert states(folder) == ["finished"]


def test_a_trial_that_raises_on_one_rank_while_the_other_waits_is_given_up_at_the_restart(folder):
    def train(params, trial):
        with sl.Run(trial, maximize="score", progress=False) as run:
            assert run.is_main or number_of(trial) > 0
            torch.distributed.barrier()
            run.log(score=1)

    assert on_two_ranks(lambda: work(train, folder, 2, tries=1)) == [1, 1]
    assert on_two_ranks(lambda: work(train, folder, 2, tries=1)) == [0, 0]
    assert states(folder) == ["failed", "finished"]


def test_one_rank_that_fails_before_its_run_ends_the_job_rather_than_hang_it(folder, monkeypatch):
    monkeypatch.setattr(attempt, "LONE_FAILURE_SECONDS", 0.1)

    def train(params, trial):
        assert sl.rank() == 0
        quick(params, trial)

    assert on_two_ranks(lambda: work(train, folder, 1)) == [1, 1]


def test_sixteen_trials_on_digits_with_two_workers_killed_twice_each_start_once(folder, tmp_path):
    train_set, valid_set, _ = image.load_digits()
    space = {"lr": sl.log_range(1e-4, 0.1), "width": sl.powers_of_two(16, 64)}

    def train(params, trial, halt_from):
        with sl.Run(trial, params, save_every=9, maximize="val/acc", progress=False) as run:
            layers = torch.nn.Linear(64, params["width"]), torch.nn.ReLU(), torch.nn.Linear(params["width"], 10)
            model = torch.nn.Sequential(torch.nn.Flatten(), *layers)
            opt = torch.optim.Adam(model.parameters(), lr=params["lr"])
            run.track(model=model, opt=opt)
            for _ in run.epochs(3):
                for x, y in run.batches(sl.Loader(train_set, 64, shuffle=True)):
                    if run.step == 0:
                        note(tmp_path / "starts", trial.name)
                    if run.step == 13 and number_of(trial) >= halt_from:
                        sl.read_run(trial)  # waits for the save
                        note(tmp_path / f"halted{halt_from}", trial.name)
                        signal.pause()
                    opt.zero_grad()
                    (loss := F.cross_entropy(model(x), y)).backward()
                    opt.step()
                    run.log(loss=loss)
                run.evaluate(model, sl.Loader(valid_set, 512), image.score)

    def worker(halt_from):
        return lambda: work(functools.partial(train, halt_from=halt_from), folder, 16, space, pruner="median")

    for halt_from in (3, 10):
        with forked(worker(halt_from), worker(halt_from)):  # killed as the block ends
            until(lambda path=tmp_path / f"halted{halt_from}": len(notes(path)) == 2)
        assert states(folder).count("waiting") == 2
    assert exit_codes(worker(16), worker(16)) == [0, 0]

    result = read_sweep(folder)
    assert len(result.trials) == 16
    assert set(states(folder)) == {"finished", "pruned"}
    assert sorted(notes(tmp_path / "starts")) == [[trial.folder.name] for trial in result.trials]
    assert result.best.value > 0.85
    for [name] in notes(tmp_path / "halted3") + notes(tmp_path / "halted10"):
        train(result.trials[number_of(folder / name)].params, tmp_path / name, halt_from=16)
        resumed = history(folder / name)
        assert len(resumed) > 13
        assert resumed == history(tmp_path / name)[: len(resumed)]
