"""A small, varied part of the architecture sweep."""

import runpy
from pathlib import Path

import pytest

SWEEP = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "benchmarks" / "architectures.py"))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


# Fused activations; tokens flattened into axis 0; 1×1 maps; norms that only training reaches.
@pytest.mark.parametrize("name", ["mobilenetv3_small_050", "levit_128s", "tinynext_t", "torchvision:googlenet"])
def test_surgery(name, tmp_path):
    assert "swapped" in SWEEP["surgery"](name, tmp_path)


@pytest.mark.parametrize("name", ["convnext_zepto_rms", "edgenext_xx_small", "starnet_s050"])
def test_deep_inspection(name, tmp_path):
    assert int(SWEEP["inspect"](name, tmp_path).split()[0]) > 10
