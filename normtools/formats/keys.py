"""Compare state dict keys, and recognise those of norm layers."""

import re
from collections.abc import Container, Iterable, Mapping
from itertools import accumulate, takewhile

from normtools.formats.storage import StoredTensor

STATISTICS = ("running_mean", "running_var")
COUNTER = "num_batches_tracked"
_WRAPPERS = ("module", "_orig_mod", "_module")
_SYNONYMS = {"gamma": "weight", "beta": "bias"}

# torchvision's loaders rename these keys of its published files.
_OLDER_SPELLINGS = [
    (re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])\."), r"\1\2."),
    (re.compile(r"(rpn\.head\.conv)\.(weight|bias)$"), r"\1.0.0.\2"),
    (re.compile(r"(fpn\.(?:inner|layer)_blocks\.\d)\.(weight|bias)$"), r"\1.0.\2"),
    *((re.compile(rf"mask_head\.mask_fcn{i + 1}\."), f"mask_head.{i}.0.") for i in range(4)),
    *((re.compile(rf"(ion_head\.conv)\.{2 * i}\.(weight|bias)$"), rf"\1.{i}.0.\2") for i in range(4)),
]


def join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def unwrapped(key: str, real: Container[str] | None = None) -> str:
    """Return the key without the segments that DataParallel, torch.compile and Opacus add.

    A file shows only their names. For a live model, `real` has the paths of the children that wrappers hold, so that
    another child called `module` stays.
    """
    parts = key.split(".")
    added = {i for i, part in enumerate(parts) if part in _WRAPPERS}
    if real is not None:
        added = {i for i in added if ".".join(parts[: i + 1]) in real}
    return ".".join(part for i, part in enumerate(parts) if i not in added)


def wrapper_prefixes(keys: Iterable[str]) -> list[str]:
    """Return the prefixes that wrappers around a whole model may have added to the keys, shortest first."""
    found = {""}
    for key in keys:
        found.update(accumulate(f"{part}." for part in takewhile(_WRAPPERS.__contains__, key.split("."))))
    return sorted(found, key=lambda prefix: (prefix.count("."), prefix))


def canonical(key: str) -> str:
    """Return the key without wrapper segments, and in torchvision's present spelling."""
    key = unwrapped(key)
    for pattern, replacement in _OLDER_SPELLINGS:
        key = pattern.sub(replacement, key)
    return key


def natural_order(name: str) -> list[str]:
    """Return a sort key that puts layer2 before layer10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def by_module(tensors: Mapping[str, StoredTensor]) -> dict[str, dict[str, StoredTensor]]:
    """Group tensors by their module's path. `gamma` and `beta` become `weight` and `bias`."""
    modules: dict[str, dict[str, StoredTensor]] = {}
    for key, tensor in tensors.items():
        path, _, leaf = key.rpartition(".")
        modules.setdefault(path, {})[leaf] = tensor
    return {
        path: {_SYNONYMS[leaf]: t for leaf, t in own.items()} if own.keys() == _SYNONYMS.keys() else own
        for path, own in modules.items()
    }


def could_be_norm(own: Mapping[str, StoredTensor]) -> bool:
    """Return True if a module's tensors include running statistics, or are an elementwise weight and bias."""
    if any(name in own for name in STATISTICS):
        return True
    if "weight" not in own or not own.keys() <= {"weight", "bias", COUNTER}:
        return False
    shape = own["weight"].shape
    return shape == own["bias"].shape and bool(shape) if "bias" in own else len(shape) == 1 and shape[0] > 1
