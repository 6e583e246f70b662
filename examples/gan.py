"""A GAN that draws 8x8 digits: two models, two optimizers, and a sheet of samples each epoch.

python examples/gan.py
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import softplus

import steadyloop as sl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", default="runs/gan")
parser.add_argument("--epochs", type=int, default=80)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--lr", type=float, default=1e-3)
args = parser.parse_args()


def mlp(inputs, outputs):
    layers = [nn.Linear(inputs, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Linear(128, outputs))


with sl.Run(args.folder, config=args) as run:
    digits = torch.tensor(load_digits().data / 16, dtype=torch.float32)
    loader = sl.Loader(digits, args.batch_size, shuffle=True, drop_last=True)
    generator = run.parallel(nn.Sequential(mlp(16, 64), nn.Sigmoid()))
    critic = run.parallel(mlp(64, 1))
    g_opt = torch.optim.Adam(generator.parameters(), args.lr, betas=(0.5, 0.999))
    d_opt = torch.optim.Adam(critic.parameters(), args.lr, betas=(0.5, 0.999))
    run.track(generator=generator, critic=critic, g_opt=g_opt, d_opt=d_opt)
    fixed_noise = torch.randn(256, 16, device=run.device)  # Every start draws the same, so it needs no tracking.

    for _ in run.epochs(args.epochs):
        for real in run.batches(loader):
            fake = generator(torch.randn(len(real), 16, device=run.device))

            d_loss = softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()
            d_opt.zero_grad()
            d_loss.backward()
            d_opt.step()

            g_loss = softplus(-critic(fake)).mean()
            g_opt.zero_grad()
            g_loss.backward()
            g_opt.step()
            run.log(d_loss=d_loss, g_loss=g_loss)

        with torch.no_grad():
            samples = generator(fixed_noise).cpu()
        # A GAN's losses say little. This falls as every real digit comes to have a sample near it.
        distance = torch.cdist(digits, samples).amin(1).mean()
        run.log(distance=distance, samples=sl.Image(samples[:64].view(-1, 1, 8, 8)))
