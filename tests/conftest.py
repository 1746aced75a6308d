import gc
import os
from contextlib import nullcontext

import pytest
import torch
from click.testing import CliRunner
from hypothesis import settings

import normtools as nt
from normtools_cli.main import cli
from simulated_device import SimulatedDevice
from support import tiny_timm, write_images

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["COLUMNS"] = "80"
if "PYTEST_XDIST_WORKER" in os.environ:  # The models are tiny, so a core does more for a second worker.
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # Child processes then round alike.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.register_profile("fuzz", deadline=None, database=None, max_examples=5000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks all the libraries that the tests have imported.


@pytest.fixture(autouse=True)
def seeded_in_a_scratch_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def simulated_where_absent(request):
    device = getattr(request.node, "callspec", None) and request.node.callspec.params.get("device")
    absent = {"cuda": not torch.cuda.is_available(), "mps": not torch.backends.mps.is_available()}.get(device)
    with SimulatedDevice() if absent else nullcontext():
        yield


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
