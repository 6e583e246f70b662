"""Classify point clouds by their longest axis, in the manner of PointConT."""

from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

from steadyloop import classic as utils

Path("cls.yaml").write_text("lr: 0.03\n")
cfg = SimpleNamespace(cfg_path="cls.yaml", wandb=SimpleNamespace(project="clouds", config={"lr": 0.03}))
utils.Wandb.launch(cfg, True)


def clouds(count):
    label = torch.randint(3, (count, 1))
    return torch.randn(count, 3, 16) * (0.2 + torch.eye(3)[label[:, 0], :, None]), label


torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv1d(3, 16, 1), nn.ReLU(), nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.BatchNorm1d(16), nn.Linear(16, 3)
)
flops, macs, params = utils.profile_model(model, [clouds(1)[0]])
print(f"GFLOPs {flops / 1e9:.6f}, GMACs {macs / 1e9:.6f}, parameters {params}")

optimizer = torch.optim.Adam(model.parameters(), lr=cfg.wandb.config["lr"])
for _ in range(60):
    data, label = clouds(32)
    loss = utils.cal_loss(model(data), label)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

data, label = clouds(200)
accuracy = (model.eval()(data).argmax(1) == label[:, 0]).float().mean().item()
torch.save(model.state_dict(), "model.pth")
utils.Wandb.add_file("model.pth")
