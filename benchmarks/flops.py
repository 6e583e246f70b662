"""Print the forward MACs that steadyloop, torch's FlopCounterMode and fvcore count, on the CPU in eval mode."""

from __future__ import annotations

import torch
import transformers
from fvcore.nn import FlopCountAnalysis
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from steadyloop.profiling.profile import profile


class PointLayer(nn.Module):
    """Average each point's 16 nearest neighbours in feature space, and project the result."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(64, 64)

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        nearest = torch.cdist(points, points).topk(16, largest=False).indices
        return self.project(points[nearest].mean(1))


def main() -> None:
    image = torch.randn(1, 3, 224, 224)
    resnet = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    vit = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
    cases = {
        "ResNet-50, 224x224": (resnet, image),
        "ViT-B/16, 224x224": (vit, image),
        "LSTM, 2 layers of 512, 100 steps": (nn.LSTM(512, 512, 2), torch.randn(100, 1, 512)),
        "`cdist` layer, 1,024 points of 64": (PointLayer(), torch.randn(1024, 64)),
    }
    print("| forward GMACs | steadyloop | `FlopCounterMode` | fvcore |\n| --- | ---: | ---: | ---: |")
    for name, (model, example) in cases.items():
        model.eval()
        with torch.no_grad(), FlopCounterMode(display=False) as stock:
            model(example)
        fvcore = FlopCountAnalysis(model, example).unsupported_ops_warnings(False).uncalled_modules_warnings(False)
        counts = (profile(model, example).macs, stock.get_total_flops() / 2, fvcore.total())
        print(f"| {name} | " + " | ".join(f"{count / 1e9:.3f}" for count in counts) + " |", flush=True)


if __name__ == "__main__":
    main()
