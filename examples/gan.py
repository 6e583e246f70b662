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
parser.add_argument("--epochs", type=int, default=60)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--lr", type=float, default=3e-3)
args = parser.parse_args()


def mlp(inputs, outputs, norm):
    hidden = [nn.Sequential(nn.Linear(width, 128), norm(128), nn.LeakyReLU(0.2)) for width in (inputs, 128)]
    return nn.Sequential(*hidden, nn.Linear(128, outputs))


with sl.Run(args.folder, config=args) as run:
    digits = torch.tensor(load_digits().data / 8 - 1, dtype=torch.float32)
    loader = sl.Loader(digits, args.batch_size, shuffle=True, drop_last=True)
    generator = run.parallel(nn.Sequential(mlp(16, 64, nn.BatchNorm1d), nn.Tanh()))
    critic = run.parallel(mlp(64, 1, nn.Identity))
    g_opt = torch.optim.Adam(generator.parameters(), args.lr, betas=(0.5, 0.999))
    d_opt = torch.optim.Adam(critic.parameters(), args.lr, betas=(0.5, 0.999))
    run.track(generator=generator, critic=critic, g_opt=g_opt, d_opt=d_opt)
    fixed_noise = torch.randn(256, 16, device=run.device)  # Every start draws the same, so it needs no tracking.

    for _ in run.epochs(args.epochs):
        generator.train()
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

        generator.eval()
        with torch.no_grad():
            samples = (generator(fixed_noise).cpu() + 1) / 2
        # A GAN's losses say little. This falls as every real digit comes to have a sample near it.
        distance = torch.cdist((digits + 1) / 2, samples).amin(1).mean()
        run.log(distance=distance, samples=sl.Image(samples[:64].view(-1, 1, 8, 8)))
