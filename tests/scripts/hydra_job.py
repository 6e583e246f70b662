"""A Hydra script as it is first written: the folder is relative, and Hydra's lists reach the scheduler."""

from dataclasses import dataclass, field

import hydra
import torch
from hydra.core.config_store import ConfigStore
from torch.optim.lr_scheduler import ConstantLR, ExponentialLR, SequentialLR

import steadyloop as sl


@dataclass
class Config:
    milestones: list[int] = field(default_factory=lambda: [3])


ConfigStore.instance().store("config", Config)


@hydra.main(version_base=None, config_name="config")
def main(cfg):
    with sl.Run("run", config=cfg) as run:
        model = torch.nn.Linear(2, 1)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        scheduler = SequentialLR(opt, [ConstantLR(opt), ExponentialLR(opt, 0.5)], cfg.milestones)
        run.track(model=model, opt=opt, scheduler=scheduler)
        for _ in run.steps(6):
            opt.zero_grad()
            model(torch.randn(4, 2)).square().mean().backward()
            opt.step()
            scheduler.step()


main()
