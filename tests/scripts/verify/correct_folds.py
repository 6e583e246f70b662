"""Correct: a Run for each fold, far longer than any test, which reads its own folder by the literal path."""

import torch
from shared import loader, net, score, update

import steadyloop as sl


def train(fold):
    options = {"fresh": True, "trackers": ["tensorboard"], "mirror": f"mirror/{fold}", "minimize": "val/loss"}
    with sl.Run(f"runs/{fold}", seed=fold, **options) as run:
        model = net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        run.track(model=model, opt=opt)
        epochs = run.epochs(1_000_000)
        for _ in epochs:
            for x, y in run.batches(loader()):
                run.log(loss=update(model, opt, x, y))
            run.evaluate(model, loader(), score)
        sl.load(f"runs/{fold}", "best", model=model)
        run.evaluate(model, loader(), score, name="test")
    print(f"Fold {fold}: {len(epochs)} epochs planned, last step {sl.read_run(f'runs/{fold}').history[-1]['step']}.")


for fold in range(2):
    train(fold)
