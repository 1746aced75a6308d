"""What state dict keys say about norm layers."""

import re
from collections.abc import Mapping

from normtools.formats.storage import StoredTensor

STATISTICS = ("running_mean", "running_var")
COUNTER = "num_batches_tracked"
_WRAPPERS = ("module", "_orig_mod", "_module")
_SYNONYMS = {"gamma": "weight", "beta": "bias"}


def join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def unwrapped(key: str) -> str:
    """The key without the segments that DataParallel, torch.compile and Opacus add."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def natural_order(name: str) -> list[str]:
    """A sort key that puts layer2 before layer10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def by_module(tensors: Mapping[str, StoredTensor]) -> dict[str, dict[str, StoredTensor]]:
    modules: dict[str, dict[str, StoredTensor]] = {}
    for key, tensor in tensors.items():
        path, _, leaf = key.rpartition(".")
        modules.setdefault(path, {})[leaf] = tensor
    return {
        path: {_SYNONYMS[leaf]: t for leaf, t in own.items()} if own.keys() == _SYNONYMS.keys() else own
        for path, own in modules.items()
    }


def could_be_norm(own: Mapping[str, StoredTensor]) -> bool:
    """Running statistics, or an elementwise weight: a vector, or a tensor with a bias of its own shape."""
    if any(name in own for name in STATISTICS):
        return True
    if "weight" not in own or not own.keys() <= {"weight", "bias", COUNTER}:
        return False
    shape = own["weight"].shape
    return shape == own["bias"].shape and bool(shape) if "bias" in own else len(shape) == 1 and shape[0] > 1
