"""Other people's libraries resume exactly: the table in docs/resume.md. ZeRO is in distributed/test_own_state.py."""

import sys
import types
from pathlib import Path

import pytest
import torch
from support.runs import die_at, points, quiet_run, resumes_exactly, small_model, update
from torch import nn
from torch.nn import functional

import steadyloop as sl

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range|lr_scheduler.step)")


@pytest.fixture
def timm(monkeypatch):
    """timm's own modules, without the package's `__init__`, which needs torchvision."""
    root = Path(sys.prefix, "timm", "timm")
    if not root.is_dir():
        pytest.skip("scripts/setup dev installs timm")
    for name, path in {"timm": root, "timm.utils": root / "utils"}.items():
        monkeypatch.setitem(sys.modules, name, package := types.ModuleType(name))
        package.__path__ = [str(path)]


@pytest.fixture
def is_exact(folder, reference, capsys):
    def check(build, data=None):
        """`build()` gives the objects to track and a function of (run, batch) that makes a step."""

        def script(folder, die):
            with quiet_run(folder, save_every=2) as run:
                objects, step = build()
                run.track(**objects)
                loader = data() if data else sl.Loader(points(), 4, shuffle=True)
                for _ in run.epochs(3):
                    for batch in run.batches(loader):
                        die_at(run, die)
                        run.log(loss=step(run, batch))
            return run.step

        assert resumes_exactly(script, folder, reference, (3, 5, 9)) == 15
        assert "warning" not in capsys.readouterr().err

    return check


def plain(model, optimizer):
    return {"model": model, "opt": optimizer}, lambda _, batch: update(model, optimizer, batch)


@pytest.mark.usefixtures("timm")
@pytest.mark.parametrize("schedule", ["cosine", "tanh", "step", "poly", "plateau"])
@pytest.mark.parametrize("average", ["ModelEmaV2", "ModelEmaV3"])
def test_timms_schedulers_and_ema(is_exact, schedule, average):
    from timm.scheduler import create_scheduler_v2
    from timm.utils import model_ema

    def build():
        optimizer = torch.optim.AdamW((model := small_model()).parameters(), 0.1)
        options = {"num_epochs": 15, "warmup_epochs": 3, "decay_epochs": 4, "patience_epochs": 1, "noise": 0.3}
        scheduler, ema = create_scheduler_v2(optimizer, schedule, **options)[0], getattr(model_ema, average)(model, 0.9)

        def step(run, batch):
            loss = update(model, optimizer, batch)
            scheduler.step(run.step + 1, loss.item())
            ema.update(model)
            return loss

        return {"model": model, "opt": optimizer, "sched": scheduler, "ema": ema}, step

    is_exact(build)


@pytest.mark.usefixtures("timm")
@pytest.mark.parametrize("average", ["ModelEma", "ModelEmaV2"])
def test_timms_ema_through_its_attributes(is_exact, average):
    from timm.utils import model_ema

    def build():
        optimizer = torch.optim.AdamW((model := small_model()).parameters(), 0.1)
        ema = getattr(model_ema, average)(model, 0.9)

        def step(run, batch):
            loss = update(model, optimizer, batch)
            ema.decay *= 0.99
            ema.update(model)
            return loss

        return {"model": model, "opt": optimizer, "ema": sl.attributes(ema)}, step

    is_exact(build)


@pytest.mark.parametrize("name", ["AdamWScheduleFree", "SGDScheduleFree", "ScheduleFreeWrapper"])
def test_schedule_free(is_exact, name):
    kind = getattr(pytest.importorskip("schedulefree"), name)

    def build():
        parameters = (model := small_model()).parameters()
        optimizer = (
            kind(torch.optim.SGD(parameters, 0.1)) if "Wrapper" in name else kind(parameters, 0.1, warmup_steps=4)
        )

        def step(run, batch):
            optimizer.train()
            loss = update(model, optimizer, batch)
            if run.step % 4 == 3:
                optimizer.eval()
            return loss

        return {"model": model, "opt": optimizer}, step

    is_exact(build)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has Muon from 2.9 on")
def test_torchs_muon(is_exact):
    def build():
        model = small_model()
        matrices, rest = ([x for x in model.parameters() if x.ndim == dims] for dims in (2, 1))
        return plain(model, sl.Optimizers(torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(rest)))

    is_exact(build)


def test_quantization_aware_training(is_exact):
    quantization = pytest.importorskip("torch.ao.quantization")

    def build():
        model = nn.Sequential(quantization.QuantStub(), *small_model(), quantization.DeQuantStub())
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        model = quantization.prepare_qat(model)
        return plain(model, torch.optim.Adam(model.parameters(), 0.1))

    is_exact(build)


@pytest.mark.parametrize("only_adapters", [True, False])
def test_peft(is_exact, only_adapters):
    peft = pytest.importorskip("peft")

    def build():
        model = peft.get_peft_model(small_model(), peft.LoraConfig(r=2, lora_dropout=0.2, target_modules=["0", "3"]))
        objects, step = plain(model, torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 0.1))
        return objects | ({"model": sl.trainable(model)} if only_adapters else {}), step

    is_exact(build)


def test_pytorch_geometric(is_exact):
    geometric = pytest.importorskip("torch_geometric")
    generator = torch.Generator().manual_seed(0)
    graphs = [
        geometric.data.Data(
            torch.randn(n, 4, generator=generator),
            torch.randint(n, (2, 9), generator=generator),
            y=torch.tensor([n % 3]),
        )
        for n in range(3, 23)
    ]

    def build():
        stepper = sl.Stepper(model := geometric.nn.GCNConv(4, 3), torch.optim.Adam(model.parameters()), micro_batch=3)

        def loss(batch):
            pooled = geometric.nn.global_mean_pool(model(batch.x, batch.edge_index), batch.batch)
            return functional.cross_entropy(pooled, batch.y)

        def step(_, batch):
            whole = loss(batch).detach()
            torch.testing.assert_close(found := stepper(loss, batch), whole)
            return found

        return {"model": model, "opt": stepper.optimizer}, step

    is_exact(build, lambda: geometric.loader.DataLoader(graphs, 4, shuffle=True))


@pytest.mark.parametrize("shuffled", [True, False])
def test_a_hugging_face_stream(is_exact, shuffled):
    datasets = pytest.importorskip("datasets")

    def data():
        x, y = points().tensors
        stream = datasets.Dataset.from_dict({"x": x.tolist(), "y": y.tolist()}).to_iterable_dataset(2)
        stream = (stream.shuffle(0, buffer_size=5) if shuffled else stream).with_format("torch")
        return sl.Loader(stream, 4, collate_fn=lambda rows: [torch.stack([row[key] for row in rows]) for key in "xy"])

    is_exact(lambda: plain(model := small_model(), torch.optim.Adam(model.parameters(), 0.1)), data)
