import importlib
import pickle
import runpy
from pathlib import Path

import optuna
import pytest
import torch
from support.classic_cases import assert_matches, cases
from torch.utils.data import DataLoader

from steadyloop.classic.pruning import PyTorchLightningPruningCallback

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not have many workers|LeafSpec)")


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def pl(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return importlib.import_module(request.param)


def fit(pl, callback, losses, **options):
    class Scripted(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def validation_step(self, batch):
            self.log("val_loss", -99.0 if self.trainer.sanity_checking else losses[self.current_epoch])

        def on_train_epoch_end(self):
            self.log("train_loss", losses[self.current_epoch])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=len(losses), callbacks=callback, **quiet, **options)
    loader = DataLoader(torch.ones(2, 1))
    trainer.fit(Scripted(), loader, loader)
    return trainer


def study_of(pl, losses, pruner, monitor="val_loss", **options):
    def objective(trial):
        fit(pl, [PyTorchLightningPruningCallback(trial, monitor)], losses[trial.number], **options)
        return losses[trial.number][-1]

    study = optuna.create_study(pruner=pruner)
    study.optimize(objective, n_trials=len(losses))
    return [(trial.state.name, trial.intermediate_values) for trial in study.trials]


@cases("PyTorchLightningPruningCallback")
def test_pruning_follows_the_contract(case, pl):
    class AtStep(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return trial.last_step == case["inputs"]["should_prune_at_step"]

    study, pruned = optuna.create_study(pruner=AtStep()), None
    try:
        fit(pl, [PyTorchLightningPruningCallback(study.ask(), "val_loss")], case["inputs"]["val_loss_per_epoch"])
    except optuna.TrialPruned as error:
        pruned = str(error)
    assert_matches({"reports": study.trials[0].intermediate_values.items(), "pruned": pruned}, case["expected"])


def test_a_trial_behind_the_median_is_pruned_and_the_next_runs(pl):
    pruner = optuna.pruners.MedianPruner(n_startup_trials=1)
    assert study_of(pl, [[3.0, 2.0, 1.0], [3.0, 4.0, 0.0], [2.0, 1.0]], pruner) == [
        ("COMPLETE", {0: 3.0, 1: 2.0, 2: 1.0}),
        ("PRUNED", {0: 3.0, 1: 4.0}),
        ("COMPLETE", {0: 2.0, 1: 1.0}),
    ]


@pytest.mark.filterwarnings("error:The reported value is ignored")
@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"val_check_interval": 1}, [0, 1]),
        ({"monitor": "train_loss", "limit_val_batches": 0}, [0, 1]),
        ({"check_val_every_n_epoch": 2}, [1, 3]),
    ],
)
def test_each_epoch_with_a_new_value_is_reported_once(pl, options, steps):
    found = study_of(pl, [[1.0] * (steps[-1] + 1)], optuna.pruners.NopPruner(), **options)
    assert found == [("COMPLETE", dict.fromkeys(steps, 1.0))]


class Impatient(PyTorchLightningPruningCallback):
    def __init__(self, trial):
        super().__init__(trial, "val_loss", patience=1, mode="max")


def test_a_subclass_stops_early_as_the_trainers_own_early_stopping(pl):
    callback = Impatient(optuna.create_study().ask())
    trainer = fit(pl, callback, [1.0, 2.0, 1.5, 3.0])
    assert trainer.early_stopping_callback is callback
    assert (callback.stopped_epoch, trainer.current_epoch) == (2, 3)


def test_a_pickled_callback_still_prunes(pl):
    trial = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=2.0)).ask()
    callback = pickle.loads(pickle.dumps(PyTorchLightningPruningCallback(trial, "val_loss")))
    with pytest.raises(optuna.TrialPruned, match="at epoch 1"):
        fit(pl, [callback], [1.0, 3.0, 1.0])


def test_a_neural_process_sweep_learns_and_prunes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    found = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "classic_neural_processes.py"))
    learning, frozen = found["study"].trials
    assert (learning.state.name, frozen.state.name) == ("COMPLETE", "PRUNED")
    assert learning.value < frozen.intermediate_values[0] / 2
