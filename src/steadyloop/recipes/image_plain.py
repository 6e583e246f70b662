"""Continue the image runs whose config has no `mixup`: plain training on digits, with no mixing and no EMA.

`steadyloop train image` comes here for such a folder, since the recipe in `image.py` would refuse it.
"""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path

import torch
import torch.nn.functional as F

import steadyloop as sl
from steadyloop.recipes.image import Config, VisionTransformer, augment, load_digits, score

SETTINGS = "epochs batch_size lr weight_decay warmup width depth heads dropout augment seed".split()  # noqa: SIM905


def wrote(folder: str | Path) -> bool:
    try:
        return set(sl.read_run(folder).config or ()) == set(SETTINGS)
    except sl.errors.FolderError:
        return False


def train(cfg: Config, folder: str | Path) -> None:
    train_set, valid_set, test_set = load_digits()
    torch.set_num_threads(1)
    # Any other setting that was given goes in too, so that the run refuses it and does not ignore it.
    defaults = Config()
    config = {key: it for key, it in dataclasses.asdict(cfg).items() if key in SETTINGS or it != getattr(defaults, key)}

    with sl.Run(folder, config, cfg.seed, save_every="2s", allow_change=["epochs"], deterministic=True) as run:
        loader = sl.Loader(train_set, batch_size=cfg.batch_size, shuffle=True)
        valid = sl.Loader(valid_set, batch_size=512)
        steps = cfg.epochs * len(loader)

        def warmup_then_cosine(step: int) -> float:
            if step < cfg.warmup:
                return (step + 1) / cfg.warmup
            return (1 + math.cos(math.pi * (step - cfg.warmup) / max(1, steps - cfg.warmup))) / 2

        model = run.parallel(VisionTransformer(cfg))
        opt = torch.optim.AdamW(model.parameters(), lr=cfg.lr, weight_decay=cfg.weight_decay)
        schedule = torch.optim.lr_scheduler.LambdaLR(opt, warmup_then_cosine)
        run.track(model=model, opt=opt, schedule=schedule)

        for _epoch in run.epochs(cfg.epochs):
            for images, labels in run.batches(loader):
                logits = model(augment(images, cfg.augment))
                loss = F.cross_entropy(logits, labels, label_smoothing=0.1)
                opt.zero_grad()
                loss.backward()
                opt.step()
                run.log(loss=loss, acc=sl.accuracy(logits, labels), lr=schedule.get_last_lr()[0])
                schedule.step()
            run.evaluate(model, valid, score)

        test = run.evaluate(model, sl.Loader(test_set, batch_size=512), score, name="test")
        run.print(f"test/acc {test['acc']:.2%} on {len(test_set)} held-out digits. The run is in {folder}")
