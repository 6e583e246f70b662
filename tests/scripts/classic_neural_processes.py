"""Sweep a latent neural process over lines through the origin, in the manner of attentive neural processes."""

import optuna
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from steadyloop import classic as utils


class NeuralProcess(pl.LightningModule):
    def __init__(self, hparams):
        super().__init__()
        self.save_hyperparameters(dict(hparams))
        self.encoder = nn.Sequential(nn.Linear(2, hparams.width), nn.ReLU(), nn.Linear(hparams.width, 2))
        self.log_scale = nn.Parameter(torch.zeros(()))
        self.outputs = []

    def latent(self, x, y):
        return self.encoder(torch.stack([x, y], -1)).mean(1).chunk(2, -1)

    def forward(self, x, y):
        prior, post = self.latent(x[:, :4], y[:, :4]), self.latent(x, y)
        slope = post[0] + (post[1] / 2).exp() * torch.randn_like(post[0])
        log_p = utils.log_prob_sigma(y, slope * x, self.log_scale).mean()
        kl = utils.kl_loss_var(*prior, *post).mean()
        return {"loss": kl - log_p, "log": {"kl": kl, "mse": (prior[0] * x - y) ** 2}}

    def training_step(self, batch):
        return self(*batch)["loss"]

    def validation_step(self, batch):
        self.outputs.append(self(*batch))

    def on_validation_epoch_end(self):
        self.log("val_mse", utils.agg_dict([output["log"] for output in self.outputs])["mse"])
        print(utils.round_values(utils.agg_logs(self.outputs)))
        self.outputs.clear()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


def lines(count):
    x = torch.rand(count, 8) + 0.5
    return DataLoader(TensorDataset(x, 2 * torch.randn(count, 1) * x), batch_size=16)


def objective(trial):
    utils.init_random_seed(0)
    hparams = utils.ObjectDict(width_power=4).copy(lr=trial.suggest_float("lr", 0, 0.1))
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=3,
        callbacks=[utils.PyTorchLightningPruningCallback(trial, monitor="val_mse")],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(NeuralProcess(utils.hparams_power(hparams)), lines(160), lines(40))
    return trainer.callback_metrics["val_mse"].item()


study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1))
for lr in (0.03, 0.0):
    study.enqueue_trial({"lr": lr})
study.optimize(objective, n_trials=2)
