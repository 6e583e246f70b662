import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from omegaconf import OmegaConf
from support.classic_cases import assert_matches, cases

from steadyloop.classic.tracking import Wandb, WandbUrls
from steadyloop.errors import MissingExtraError, UsageError

SCRIPTS = Path(__file__).parents[1] / "scripts"


@pytest.fixture(autouse=True)
def _alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Wandb, "IS_ACTIVE", False)
    # The repository is looked for above the main script first, which may be a test runner inside a checkout.
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    home = tmp_path_factory.mktemp("wandb")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_CONSOLE", "off")
        # The system monitor would look for a cloud provider's metadata service.
        patch.setenv("WANDB_X_DISABLE_STATS", "true")
        patch.setenv("WANDB_X_DISABLE_META", "true")
        patch.setenv("WANDB_X_DISABLE_MACHINE_INFO", "true")
        for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
            patch.setenv(f"WANDB_{name}", str(home))
        import wandb

        yield wandb
        wandb.teardown()


@pytest.fixture
def wandb(client):
    yield client
    client.finish()
    client.tensorboard.unpatch()


@pytest.fixture
def received(client, monkeypatch):
    """The arguments of `wandb.init`, which a started run no longer shows as they were given."""
    arguments = {}
    monkeypatch.setattr(client, "init", lambda **given: arguments.update(given))
    return arguments


def git(*arguments):
    options = ["-c", "user.name=Test", "-c", "user.email=test@example.test", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *options, *arguments], check=True, capture_output=True, text=True).stdout


def repository_with_changes(names):
    git("init")
    for name in names:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("old\n")
    git("add", *names)
    git("commit", "-m", "Start")
    for name in names:
        Path(name).write_text("new\n")


def files_in(diff):
    return re.findall(r"(?m)^diff --git a/(\S+)", diff)


def config(**settings):
    return SimpleNamespace(wandb=SimpleNamespace(**settings))


@cases("WandbUrls")
def test_urls_follow_the_contract(case):
    urls = WandbUrls(case["inputs"]["url"])
    assert_matches(repr(urls) if "read" in case["inputs"] else vars(urls), case["expected"])


@cases("Wandb.add_file")
def test_adding_a_file_follows_the_contract(case):
    assert (case["inputs"]["launched"], case["expected"]) == (False, {"raises": "RuntimeError"})
    with pytest.raises(RuntimeError):
        Wandb.add_file(case["inputs"]["file_path"])


@cases("Wandb.launch")
def test_launching_follows_the_contract(case, client, received, monkeypatch):
    given, cfg = case["inputs"], config(**case["inputs"]["cfg_wandb"])
    if "init_raises" in given:
        monkeypatch.setattr(client, "init", lambda **given: int("refused"))
        with pytest.raises(ValueError, match="refused"):
            Wandb.launch(cfg, True)
        found = {"IS_ACTIVE": Wandb.IS_ACTIVE}
    elif given["git"]:
        repository_with_changes(given["git"]["modified"])
        Wandb.launch(cfg, True)
        found = files_in(received["config"]["gitdiff"])
    else:
        Wandb.launch(cfg, True)
        found = received
        found["config"]["run_path"] = found["config"]["run_path"].replace(str(Path.cwd()), "<cwd>")
    assert_matches(found, case["expected"])


@pytest.mark.parametrize(
    ("url", "page"),
    [
        ("https://wandb.ai/t/p/runs/id/?nw=1#top", "https://wandb.ai/t/p/runs/id"),
        ("https://wandb.ai/t/runs/runs/id/files/runs/last.pt", "https://wandb.ai/t/runs/runs/id"),
        ("https://api.wandb.ai/files/t/p/id/last.pt", "https://app.wandb.ai/t/p/runs/id"),
        ("http://example.test:8080/lab/t/p/runs/id/logs", "http://example.test:8080/lab/t/p/runs/id"),
    ],
)
def test_any_address_within_a_run_leads_to_its_pages(url, page):
    model = torch.nn.Linear(1, 1)
    Wandb.set_urls_to_model(model, url)
    assert (model.wandb.weight_url, model.wandb.chart_url) == (url, page)
    assert f"\nLOG_URL: {page}/logs\n" in repr(model.wandb)


@pytest.mark.parametrize("url", ["", "https://wandb.ai/team/project", "/team/project/runs/id"])
def test_an_address_without_a_run_is_refused(url):
    with pytest.raises(UsageError, match="not the address of a W&B run"):
        WandbUrls(url)


def test_a_real_run_gets_the_settings_the_diff_and_the_files(wandb):
    repository_with_changes(["train.py", "notebooks/plot.py"])
    Path("private.yaml").write_text("never: added\n")
    settings = {"project": "p", "id": "run1", "tags": ["a"], "notes": "", "config": {"opt": {"lr": "${lr}"}}}
    Wandb.launch(OmegaConf.create({"lr": 0.1, "cfg_path": "train.py", "wandb": settings}), True)
    run = wandb.run
    assert Wandb.IS_ACTIVE
    assert (run.offline, run.project, run.id, run.tags) == (True, "p", "run1", ("a",))
    assert dict(run.config) == {
        "opt": {"lr": 0.1},
        "run_path": str(Path.cwd()),
        "commit": git("rev-parse", "HEAD").strip(),
        "gitdiff": git("diff", "--", "train.py"),
    }
    Wandb.add_file("notebooks/plot.py")
    assert Path(run.dir, "plot.py").read_text() == "new\n"
    assert [path.read_text() for path in Path(run.dir).rglob("train.py")] == ["new\n"]
    wandb.finish()
    with pytest.raises(RuntimeError, match="launch"):
        Wandb.add_file("train.py")


def test_the_diff_is_the_same_from_an_output_folder_and_holds_staged_files(received, monkeypatch):
    repository_with_changes(["train.py", "notebooks/plot.py"])
    Path("added.py").write_text("staged\n")
    git("add", "added.py")
    Path("outputs").mkdir()
    monkeypatch.chdir("outputs")
    Wandb.launch({"wandb": {"name": "n"}}, True)
    assert (received["name"], files_in(received["config"]["gitdiff"])) == ("n", ["added.py", "train.py"])


def test_a_start_that_the_client_refuses_is_not_active(wandb):
    with pytest.raises(wandb.Error, match="project"):
        Wandb.launch(config(project="no/slashes"), True)
    assert not Wandb.IS_ACTIVE


def test_the_client_is_needed_only_to_launch(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    Wandb.launch(config(), False)
    with pytest.raises(RuntimeError, match="launch"):
        Wandb.add_file("a.txt")
    with pytest.raises(MissingExtraError, match="'wandb' extra"):
        Wandb.launch(config(), True)


def test_a_point_cloud_script_learns(wandb):
    found = runpy.run_path(str(SCRIPTS / "classic_pointcont.py"))
    assert found["accuracy"] > 0.9
    assert found["macs"] == 16 * 3 * 16 + 16 * 3
    torch.testing.assert_close(torch.load(Path(wandb.run.dir, "model.pth")), found["model"].state_dict())
