import pytest
from support.runs import Killed, killed, points, quiet_run, train

import steadyloop as sl
from steadyloop.analysis.listing import TAIL_BYTES, Summary, find_runs, summarize, varying_config


def test_runs_are_found_once_to_the_stated_depth_and_never_inside_a_run(tmp_path):
    for name in ("a", "a/media/inner", "sweep/trial-0", "1/2/3/4", "x/2/3/4/5", ".hidden/b"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "run.json").touch()
    (tmp_path / "sweep/up").symlink_to(tmp_path)
    (tmp_path / "0-latest").symlink_to(tmp_path / "a")
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    assert find_runs(tmp_path) == [tmp_path / name for name in ("1/2/3/4", "a", "sweep/trial-0")]
    assert find_runs(tmp_path, depth=1) == find_runs(tmp_path / "a") == [tmp_path / "a"]


@pytest.mark.parametrize(("goal", "pick"), [("maximize", max), ("minimize", min)])
def test_a_summary_agrees_with_the_whole_history(tmp_path, goal, pick):
    killed(train, tmp_path, 7, **{goal: "val/loss"})
    assert summarize(tmp_path).progress == "epoch 2/3"
    train(tmp_path, **{goal: "val/loss"})
    values = [row["val/loss"] for row in sl.read_run(tmp_path).history if "val/loss" in row]
    found = summarize(tmp_path)
    assert (found.status, found.step, found.progress, found.starts) == ("finished", 15, "epoch 3/3", 2)
    assert (found.best, found.last["val/loss"]) == (pick(values), values[-1])


def test_progress_and_the_best_value_go_on_past_the_last_checkpoint(tmp_path):
    with pytest.raises(Killed), quiet_run(tmp_path, save_every=4, maximize="score") as run:
        for _ in run.batches(sl.Loader(points(19), batch_size=2)):
            if run.step == 6:
                raise Killed
            run.log(score=run.step)
    found = summarize(tmp_path)
    assert (found.progress, found.best) == ("step 6/10", 5)


def test_progress_counts_the_batches_that_a_sampler_draws(tmp_path):
    with quiet_run(tmp_path) as run:
        drawn = list(run.batches(sl.Loader(points(20), batch_size=2, sampler=[0, 1, 2] * 10)))
    assert len(drawn) == 15 and summarize(tmp_path).progress == "step 15/15"


def test_a_history_that_another_program_wrote_is_read_whole(tmp_path):
    train(tmp_path)
    rows = '{"step":1,"early":1}\n' + '{"step":20,"loss":2}\n' * (TAIL_BYTES // 20) + '{"step":21,"lo'
    (tmp_path / "metrics.jsonl").write_text(rows)
    assert (summarize(tmp_path).step, summarize(tmp_path).last) == (20, {"early": 1, "loss": 2})


def test_only_settings_that_vary_are_picked(tmp_path):
    configs = [{"opt": {"lr": 1, "wd": 0}, "on": True}, {"opt": {"lr": 2, "wd": 0.0}, "on": 1, "new": "x"}]
    runs = [Summary(tmp_path, "finished", config=config, seed=0) for config in configs]
    assert varying_config([*runs, Summary(tmp_path, "unreadable")]) == {
        "opt.lr": [1, 2, None],
        "on": [True, 1, None],
        "new": [None, "x", None],
    }
