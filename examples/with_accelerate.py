"""Accelerate keeps the precision, the accumulation and DDP. The run adds the loops, and a resume from any batch.

python examples/with_accelerate.py
torchrun --nproc-per-node 2 examples/with_accelerate.py
"""

import argparse

import torch
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset, random_split

import steadyloop as sl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", default="runs/accelerate")
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--batch-size", type=int, default=16, help="on each rank")
parser.add_argument("--accumulate", type=int, default=4)
parser.add_argument("--warm-up", type=int, default=10, help="in steps of the scheduler")
parser.add_argument("--precision", default="bf16", choices=["no", "bf16", "fp16"])
args = parser.parse_args()


def score(model, batch):
    x, y = batch
    return {"acc": sl.accuracy(model(x), y)}


with sl.Run(args.folder, config=args, maximize="val/acc") as run:
    accelerator = Accelerator(
        mixed_precision=args.precision, gradient_accumulation_steps=args.accumulate, cpu=run.device.type == "cpu"
    )
    pixels, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels))
    train_set, valid_set = random_split(digits, [0.8, 0.2])
    train, valid = DataLoader(train_set, args.batch_size, shuffle=True), DataLoader(valid_set, 128)

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
    opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.LinearLR(opt, 0.1, total_iters=args.warm_up)
    model, opt, train, valid, scheduler = accelerator.prepare(model, opt, train, valid, scheduler)
    run.track(model=model, opt=opt, scheduler=scheduler)  # The accelerator's own state is saved with them.

    for _ in run.epochs(args.epochs):
        for x, y in run.batches(train):
            with accelerator.accumulate(model):
                loss = cross_entropy(model(x), y)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                opt.step()
                scheduler.step()
                opt.zero_grad()
            run.log(loss=loss, lr=scheduler.get_last_lr()[0])
        run.evaluate(model, valid, score)
