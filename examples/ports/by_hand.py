"""A character model whose batches are drawn by hand, at module level. Usage: by_hand.py FOLDER"""

import math
import sys
from pathlib import Path

import torch
from torch import nn

out = Path(sys.argv[1])
steps, width, context = 200, 32, 8

torch.manual_seed(1337)
text = torch.tensor(list(b"the quick brown fox jumps over the lazy dog. " * 40))
model = nn.Sequential(nn.Embedding(128, width), nn.Flatten(), nn.Dropout(0.1), nn.Linear(width * context, 128))
opt = torch.optim.AdamW(model.parameters())


def loss_of_a_batch():
    starts = torch.randint(len(text) - context, (16,))
    x = torch.stack([text[start : start + context] for start in starts])
    return nn.functional.cross_entropy(model(x), text[starts + context])


for step in range(steps):
    for group in opt.param_groups:
        group["lr"] = 0.005 * (1 + math.cos(math.pi * step / steps))
    if step % 50 == 0:
        model.eval()
        with torch.no_grad():
            print(f"step {step}: {sum(loss_of_a_batch() for _ in range(5)) / 5:.4f}")
        model.train()
    loss = loss_of_a_batch()
    opt.zero_grad()
    loss.backward()
    opt.step()

out.mkdir(parents=True, exist_ok=True)
torch.save(model.state_dict(), out / "model.pt")
