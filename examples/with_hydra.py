"""A Hydra script. Its config names the run's folder, so that the same command finds the same run again.

python examples/with_hydra.py
python examples/with_hydra.py --multirun optimizer.lr=0.001,0.01
"""

import hydra
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset, random_split

import steadyloop as sl


def score(model, batch):
    x, y = batch
    return {"acc": sl.accuracy(model(x), y)}


@hydra.main(version_base=None, config_path=".", config_name="with_hydra")
def main(cfg):
    folder = HydraConfig.get().runtime.output_dir  # It is absolute, so hydra.job.chdir does not matter.
    with sl.Run(f"{folder}/run", config=cfg, seed=cfg.seed, allow_change=["epochs"]) as run:
        pixels, labels = load_digits(return_X_y=True)
        digits = TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels))
        train_set, valid_set = random_split(digits, [0.8, 0.2])
        train, valid = sl.Loader(train_set, cfg.batch_size, shuffle=True), sl.Loader(valid_set, 512)

        model = run.parallel(instantiate(cfg.model))
        opt = instantiate(cfg.optimizer, model.parameters())
        scheduler = instantiate(cfg.scheduler, opt)
        run.track(model=model, opt=opt, scheduler=scheduler)

        for _ in run.epochs(cfg.epochs):
            for x, y in run.batches(train):
                loss = cross_entropy(model(x), y)
                opt.zero_grad()
                loss.backward()
                opt.step()
                run.log(loss=loss)
            scheduler.step()
        return run.evaluate(model, valid, score)["acc"]  # for Hydra's sweepers


if __name__ == "__main__":
    main()
