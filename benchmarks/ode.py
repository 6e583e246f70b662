"""Backward evaluations with the adjoint seminorm and with the default norm, on a small neural ODE."""

import torch
from torch import nn

import steadyloop as sl


class Dynamics(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))

    def forward(self, t, y):
        return self.net(y)


def solve(seed, rtol, atol, seminorm):
    torch.manual_seed(seed)
    func, y0 = Dynamics(), torch.randn(32, 8)
    with sl.ode.count_evaluations(func) as nfe:
        end = sl.ode.odeint(func, y0, [0, 5], rtol=rtol, atol=atol, seminorm=seminorm)[-1]
        end.square().mean().backward()
    return nfe.backward, torch.cat([parameter.grad.flatten() for parameter in func.parameters()])


def main():
    torch.set_num_threads(1)
    for rtol, atol in [(1e-3, 1e-3), (1e-5, 1e-5), (1e-3, 1e-6), (1e-4, 1e-7), (1e-5, 1e-7), (1e-7, 1e-9)]:
        default, semi = ([solve(seed, rtol, atol, seminorm) for seed in range(10)] for seminorm in (False, True))
        before, after = (sum(count for count, _ in results) / len(results) for results in (default, semi))
        gap = max((a - b).norm() / a.norm() for (_, a), (_, b) in zip(default, semi, strict=True))
        worse = sum(b > a for (a, _), (b, _) in zip(default, semi, strict=True))
        print(
            f"rtol {rtol:.0e}, atol {atol:.0e}: {before:.1f} backward evaluations by default, {after:.1f} with the "
            f"seminorm, {1 - after / before:.0%} fewer (more on {worse} of 10 seeds); "
            f"gradients differ by at most {gap:.1e} of their norm"
        )


if __name__ == "__main__":
    main()
