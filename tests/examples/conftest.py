import pytest
from support import forking

LIBRARIES = (
    "accelerate",
    "datasets",
    "hydra",
    "ipykernel.kernelapp",
    "peft",
    "torchmetrics",
    "transformers.data.data_collator",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.gpt2.modeling_gpt2",
)


@pytest.fixture
def preloaded(forked, monkeypatch, tmp_path):
    """Start scripts in a scratch directory, as forks of a process that has imported the examples' libraries."""
    monkeypatch.setattr(forking, "extra_modules", LIBRARIES)
    monkeypatch.chdir(tmp_path)
