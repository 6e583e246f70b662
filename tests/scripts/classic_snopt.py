"""Train a neural ODE in the manner of SNOpt's repository. It writes into the working directory."""

import argparse
import time

import torch
from torch import nn
from torch.optim.lr_scheduler import MultiStepLR
from torchdiffeq import odeint_adjoint

from steadyloop import classic as utils


class Dynamics(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.nfe = nn.Linear(2, 2), 0

    def forward(self, t, y):
        self.nfe += 1
        return self.layer(y).tanh()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.dynamics, self.head = Dynamics(), nn.Linear(2, 2)

    def forward(self, x):
        options = {"norm": utils.make_seminorm(x)}
        path = odeint_adjoint(self.dynamics, x, torch.tensor([0.0, 1.0]), rtol=1e-2, atol=1e-2, adjoint_options=options)
        return self.head(path[-1])


class Trainer:
    def __init__(self, train_loader):
        self.train_loader, self.network = train_loader, Network()
        ode = torch.optim.Adam(self.network.dynamics.parameters(), lr=0.05)
        head = torch.optim.SGD(self.network.head.parameters(), lr=0.3, momentum=0.5)
        self.optim = utils.OptimizerList([ode, head])
        self.sched = utils.MultiStepLRList([None, MultiStepLR(head, [6])], allow_none=True)
        self.f_nfe_meter = utils.ExponentialRunningAverageMeter()
        self.b_nfe_meter = utils.ExponentialRunningAverageMeter()
        self.time_start = time.time()

    def get_last_lr(self, opt):
        return self.sched.get_last_lr()[0]

    def step(self, x, y):
        dynamics = self.network.dynamics
        self.optim.zero_grad()
        dynamics.nfe = 0
        loss = nn.functional.cross_entropy(self.network(x), y)
        self.f_nfe_meter.update(dynamics.nfe)
        dynamics.nfe = 0
        loss.backward()
        self.b_nfe_meter.update(dynamics.nfe)
        self.optim.step()
        return loss


opt = argparse.Namespace(epoch=8, group="toy", name="halves", gpu=0, device="cpu")
torch.manual_seed(0)
points = torch.randn(128, 2)
labels = (points.sum(1) > 0).long()
loader = list(zip(points[:96].split(24), labels[:96].split(24), strict=True))
trainer, losses, keys = Trainer(loader), utils.Collector("loss"), ["network", "optim", "sched"]
print(utils.blue(f"{utils.count_parameters(trainer.network)} parameters"))

for epoch in range(opt.epoch):
    for train_it, batch in enumerate(loader, epoch * len(loader)):
        loss = trainer.step(*batch)
        losses.append(loss)
        utils.print_train_progress(opt, trainer, train_it, loss)
    trainer.sched.step()
    losses.save()
utils.save_checkpoint(opt, trainer, keys, train_it)

restored = Trainer(loader)
utils.restore_checkpoint(opt, restored, f"checkpoint/toy/halves/train_it{train_it}.npz", keys)
with torch.no_grad():
    logits = restored.network(points[96:])
accuracy = (logits.argmax(1) == labels[96:]).float().mean()
utils.print_eval_progress(opt, trainer, train_it, nn.functional.cross_entropy(logits, labels[96:]), accuracy)
