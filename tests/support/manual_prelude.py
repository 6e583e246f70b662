"""What the manual's fragments take for granted.

A page gets `prelude()` unless it is in `SELF_CONTAINED`. A page in `SET_UP` also has a generator, which prepares the
working directory and the names, yields while the page's samples run, and then checks what they did.
"""

import argparse
import contextlib
import os
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from support.manual import PYTHON, ROOT, blocks_of
from support.processes import free_port
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import steadyloop as sl

SELF_CONTAINED = {"config.md", "losses.md", "ode.md", "profiling.md", "sweeps.md", "trackers.md"}
SET_UP = {}


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))


def score(model, batch):
    x, y = batch
    return {"acc": sl.accuracy(model(x), y)}


def prelude():
    torch.manual_seed(0)
    x, y = torch.randn(24, 8), torch.randint(3, (24,))
    data, model = TensorDataset(x, y), Net()
    return {
        "os": os,
        "torch": torch,
        "nn": nn,
        "F": F,
        "sl": sl,
        "Net": Net,
        "score": score,
        "cfg": argparse.Namespace(lr=0.01, epochs=2, steps=1000),
        "model": model,
        "opt": torch.optim.AdamW(model.parameters()),
        "x": x,
        "y": y,
        "train_set": data,
        "valid_set": data,
        "train": sl.Loader(data, 8, shuffle=True),
        "valid": sl.Loader(data, 8),
        "train_loader": DataLoader(data, 8, shuffle=True),
        "valid_loader": DataLoader(data, 8),
    }


def page(name):
    return lambda function: SET_UP.setdefault(name, contextlib.contextmanager(function))


def saved_run(folder, **objects):
    with sl.Run(folder, maximize="val/acc", progress=False) as run:
        run.track(**objects)
        for _ in run.steps(1):
            run.log({"val/acc": 1.0})


def assert_same(actual, expected):
    assert expected
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


@page("README.md")
def _readme(names, request):
    yield
    assert sum("val/acc" in row for row in sl.read_run("runs/digits").history) == names["cfg"].epochs


@page("run.md")
def _run(names, request):
    logits = names["model"](names["x"])
    names.update(logits=logits, loss=F.cross_entropy(logits, names["y"]), norm=1.0)
    saved_run("runs/a", model=Net())
    torch.save(Net().state_dict(), "weights.pt")
    yield


@page("checkpoint-format.md")
def _checkpoint_format(names, request):
    saved = Net()
    saved_run("runs/a", model=saved, opt=names["opt"])
    names.update(folder="runs/a", checkpoint=sl.read_run("runs/a").checkpoints[-1].path)
    yield
    assert_same(names["model"].state_dict(), saved.state_dict())


@page("classic.md")
def _classic(names, request):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    request.getfixturevalue("monkeypatch").setattr("builtins.print", print)  # `init_distributed_mode` replaces it.
    data = names["train_set"]
    names.update(
        args=argparse.Namespace(lr=0.01, epochs=2, batch_size=8, checkpoint="old.pt", dist_url="env://"),
        device="cuda" if torch.cuda.is_available() else "cpu",
        loader=DataLoader(data, 8, sampler=DistributedSampler(data, num_replicas=1, rank=0)),
        DataLoader=DataLoader,
        DistributedSampler=DistributedSampler,
        DistributedDataParallel=nn.parallel.DistributedDataParallel,
    )
    request.addfinalizer(lambda: torch.distributed.is_initialized() and torch.distributed.destroy_process_group())
    yield
    sl.load("old.pt", model=names["model"], opt=names["opt"])


@page("data.md")
def _data(names, request):
    names.update(pool=torch.randn(600, 8), labelled=names["train"])
    yield


@page("ema.md")
def _ema(names, request):
    saved_run("runs/a", ema=sl.EMA(Net(), decay=0.9))
    yield


@page("optimizers.md")
def _optimizers(names, request):
    parameters = list(names["model"].parameters())
    names.update(matrices=[p for p in parameters if p.ndim == 2], others=[p for p in parameters if p.ndim != 2])
    yield


@page("stepper.md")
def _stepper(names, request):
    model = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 5))
    opt, tokens = torch.optim.AdamW(model.parameters()), torch.randint(5, (40, 7))
    names.update(model=model, opt=opt, scheduler=sl.WarmupCosine(opt, 1, 2), ema=sl.EMA(model, decay=0.9))
    names.update(train=sl.Loader((tokens[:, :-1], tokens[:, 1:]), 20))
    yield
    assert names["stepper"].updates == 2


@page("slurm.md")
def _slurm(names, request):
    os.environ["SLURM_ARRAY_TASK_ID"] = "3"
    yield
    assert sl.read_run("runs/seed-3").seed == 3


@page("spot-instances.md")
def _spot_instances(names, request):
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    request.addfinalizer(server.stop)
    request.addfinalizer(s3fs.S3FileSystem.clear_instance_cache)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_EC2_METADATA_DISABLED="true",
    )
    s3 = s3fs.S3FileSystem(skip_instance_cache=True)
    s3.mkdir("bucket")
    yield
    assert s3.glob("bucket/digits/*/index.json")


@page("sweeps.md")
def _sweeps(names, request):
    yield
    assert names["result"].done
    assert len(names["study"].trials) == 16


@page("verify.md")
def _verify(names, request):
    request.getfixturevalue("forked")
    script = blocks_of(ROOT / "docs/quick-start.md", PYTHON)[0].text
    Path("train.py").write_text(script.replace("sys.argv[1]", "'runs/a'").replace("time.sleep(0.01)", "pass"))
    yield


@page("from-lightning.md")
def _from_lightning(names, request):
    yield
    new = sl.read_run("runs/continued").load()
    saved = torch.load("old/last.ckpt", weights_only=True)
    assert_same({f"net.{key}": value for key, value in new["model"].items()}, saved["state_dict"])
    assert_same(new["opt"]["state"], saved["optimizer_states"][0]["state"])


@page("from-accelerate.md")
def _from_accelerate(names, request):
    from accelerate.state import AcceleratorState

    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    yield
    new = sl.read_run("runs/continued").load()
    assert_same(new["model"], safetensors.torch.load_file("old/model.safetensors"))
    assert_same(new["opt"]["state"], torch.load("old/optimizer.bin", map_location="cpu")["state"])
