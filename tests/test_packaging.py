"""The wheel, installed outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

import normtools as nt

ROOT = Path(__file__).parent.parent


def test_the_wheel_runs_the_main_job(saved, tmp_path):
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "*venv*"))
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", "site", "./source"], check=True)
    assert {path.name.split("-")[0] for path in Path("site").iterdir()} == {"bin", "normtools", "normtools_cli"}
    assert Path("site/normtools/py.typed").exists()
    packaged = {path.relative_to("site") for path in Path("site/normtools").rglob("*.py")}
    assert packaged == {path.relative_to(ROOT) for path in (ROOT / "normtools").rglob("*.py")}

    command = ["site/bin/normtools", "recalibrate", "model.safetensors", "--data", "photos", "-o", "tuned.safetensors"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert nt.recalibrate(saved, nt.images("photos", saved)).changed
    torch.testing.assert_close(nt.load("tuned.safetensors").state_dict(), saved.state_dict(), rtol=1e-3, atol=1e-4)
