"""torch is imported where it is used, so that the process that only starts the workers need not wait for it."""

import copy
import gc
import os
import shutil
from contextlib import nullcontext

import pytest
from click.testing import CliRunner
from hypothesis import settings

import normtools as nt
from normtools_cli.main import cli

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["COLUMNS"] = "80"
if "PYTEST_XDIST_WORKER" in os.environ:  # The models are tiny, so a core does more for a second worker.
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.register_profile("fuzz", deadline=None, database=None, max_examples=5000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


@pytest.fixture(autouse=True, scope="module")
def imports_out_of_the_collectors_sight():
    """Every edit scans the heap for models that share its layers, and the libraries of all tests make that slow."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded_in_a_scratch_folder(tmp_path, monkeypatch):
    import torch

    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def simulated_where_absent(request):
    import torch

    from simulated_device import SimulatedDevice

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


@pytest.fixture(scope="session")
def saved_once(tmp_path_factory):
    import torch

    from support import tiny_timm, write_images

    folder, model = tmp_path_factory.mktemp("saved"), torch.manual_seed(0) and tiny_timm(num_classes=3)
    nt.save(model, folder / "model.safetensors")
    write_images(folder / "photos", 24, ("a", "b", "c"))
    return folder, model


@pytest.fixture
def saved(saved_once, tmp_path):
    """A small timm model in model.safetensors, and a folder of photos."""
    shutil.copytree(saved_once[0], tmp_path, dirs_exist_ok=True)
    return copy.deepcopy(saved_once[1])
