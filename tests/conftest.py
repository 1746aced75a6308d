import os

import pytest
import torch
from click.testing import CliRunner
from hypothesis import settings

import normtools as nt
from normtools_cli.main import cli
from support import tiny_timm, write_images

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["COLUMNS"] = "80"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.register_profile("fuzz", deadline=None, database=None, max_examples=5000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


@pytest.fixture(autouse=True)
def seeded_in_a_scratch_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run():
    """Run a command line in this process, and check its exit status."""

    def invoke(line, status=0):
        result = CliRunner().invoke(cli, line.split() if isinstance(line, str) else line, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke


@pytest.fixture
def saved(tmp_path):
    """A small timm model in model.safetensors, and a folder of photos."""
    model = tiny_timm(num_classes=3)
    nt.save(model, "model.safetensors")
    write_images(tmp_path / "photos", 24, ("a", "b", "c"))
    return model
