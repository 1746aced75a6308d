"""A small, varied part of the architecture sweep."""

import runpy
from pathlib import Path

import pytest
import timm

SWEEP = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "benchmarks" / "architectures.py"))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("name", "layers", "recalibrated", "folded"),
    [
        ("test_efficientnet", 13, 13, 13),  # Fused activations.
        ("tinynext_t", 48, 48, 39),  # 1×1 maps.
    ],
)
def test_surgery(name, layers, recalibrated, folded, tmp_path):
    if not timm.is_model(name):
        pytest.skip(f"this timm has no {name}")
    counts = SWEEP["surgery"](name, tmp_path)
    assert [counts[key] for key in ("layers", "recalibrated", "folded")] == [layers, recalibrated, folded]
    assert counts["swapped"] == layers


@pytest.mark.parametrize("name", ["convnext_zepto_rms", "edgenext_xx_small", "starnet_s050"])
def test_deep_inspection(name, tmp_path):
    assert SWEEP["inspect"](name, tmp_path)["probed"] > 10
