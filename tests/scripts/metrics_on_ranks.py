"""Feed fixed scores to torchmetrics on any number of ranks. Arguments: the folder, and the step at which to stop."""

import os
import signal
import sys

import torch
from torch import nn
from torchmetrics import MetricCollection, PearsonCorrCoef
from torchmetrics.classification import BinaryAUROC, BinaryPrecision, BinaryRecall

import steadyloop as sl

folder, stop_at = sys.argv[1], int(sys.argv[2])
generator = torch.Generator().manual_seed(0)
data = torch.rand(36, generator=generator), torch.randint(2, (36,), generator=generator)

with sl.Run(folder, save_every=1, progress=False) as run:
    model = nn.Linear(1, 1)
    model.auroc = BinaryAUROC()
    model = run.parallel(model)
    counts = MetricCollection({"precision": BinaryPrecision(), "recall": BinaryRecall()})
    pearson, scored = PearsonCorrCoef(), BinaryAUROC(sync_on_compute=False)
    run.track(model=model, counts=counts, pearson=pearson)

    def score(_, batch):
        scored.update(*batch)
        return {"auroc": scored}

    for _ in run.epochs(1):
        for scores, labels in run.batches(sl.Loader(data, 6, shuffle=True)):
            if run.step == stop_at:
                run.gather(None)
                sl.read_run(folder)  # This waits for the save.
                run.gather(None)
                os.kill(os.getpid(), signal.SIGKILL)
            sl.unwrap(model).auroc.update(scores, labels)
            counts.update(scores, labels)
            pearson.update(scores, labels.float())
        run.log(counts.compute(), auroc=sl.unwrap(model).auroc.compute(), pearson=pearson.compute())
    run.evaluate(model, sl.Loader(data, 7), score)  # The last batch has one sample, for one rank.
    sharded = run.parallel(nn.Linear(1, 1), shard=True)
    run.evaluate(sharded, sl.Loader(data, 7), score, name="sharded")  # The other rank gets a stand-in.
    try:
        run.evaluate(model, sl.Loader(data, 1), score, name="single")
    except sl.errors.UsageError as error:
        run.print(error)
    if run.is_main:
        run.log(alone=sl.evaluate(model, sl.Loader(data, 7), score))
