"""Modules that were pickled whole. Only here may a file's code run, if the user has asked for that by name."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from normtools.checkpoints.origins import remember_origin
from normtools.errors import CheckpointError, brief, some
from normtools.formats.keys import join
from normtools.formats.stamps import require_unchanged, stamps_of
from normtools.formats.storage import are_sizes
from normtools.formats.weight_sets import Weights
from normtools.layers.walk import walk

_GEOMETRY = ("kernel_size", "stride", "padding", "dilation")
_BATCH_NORMS = {"BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm"}
TRUST = (
    "--trust-pickle (trust_pickle=True) unpickles it, which runs whatever code the file names, with your rights. "
    "Give that only for a file whose author you trust"
)


def require_same_layers(model: nn.Module, weights: Weights, match: tuple[str, str], source: object) -> None:
    """Raise an error if the pickled module's classes or strides differ from those of the model that takes its weights.

    `match` is one key of the model and the file's key for the same tensor, which gives the file's prefix.
    """
    prefix, differences = match[1].removesuffix(match[0]).removesuffix("."), []
    for path, module in walk(model):
        pickled = weights.modules.get(join(prefix, path))
        if pickled is None or pickled.children or "Drop" in pickled.cls.name + type(module).__name__:
            continue
        classes = {pickled.cls.name, type(module).__name__}
        if len(classes) > 1 and not classes <= _BATCH_NORMS:
            differences.append(f"{path} is a {pickled.cls.name}")
        for name in _GEOMETRY:
            value = pickled.settings.get(name)
            if (type(value) is int or are_sizes(value)) and _per_axis(getattr(module, name, value)) != _per_axis(value):
                differences.append(f"{path} has the {name} {value}")
    if differences:
        raise CheckpointError(
            f"the module in {source} is another network than the one that was built: {some(differences)}; "
            f"build the same with --factory or model=. Or {TRUST}"
        )


def _per_axis(value: object) -> object:
    """Return a size in one form, since a pooling layer keeps 2 or (2, 2) as it was given."""
    if not isinstance(value, (list, tuple)):
        return value
    return value[0] if len(set(value)) == 1 else tuple(value)


def unpickled_module(path: Path, weights: Weights) -> nn.Module:
    stamps = stamps_of([path])
    try:
        with path.open("rb") as file:  # Given a path, torch.load would go by its extension.
            value: Any = torch.load(file, map_location="cpu", weights_only=False)
        for step in weights.route:
            indexed = isinstance(value, (Mapping, Sequence))
            value = value[step] if indexed else getattr(value, str(step))
        value = value.get_submodule(weights.prefix.removesuffix(".")) if weights.prefix else value
    except (ImportError, AttributeError) as error:
        raise CheckpointError(
            f"{path} needs code that cannot be imported ({brief(error)}); install its package, or run in the folder "
            "of its project. For a class of a script's own, build the model with --factory or model= instead"
        ) from None
    except Exception as error:  # The file's own code can fail in any way.
        raise CheckpointError(
            f"unpickling {path} failed ({brief(error)}); use the versions of the libraries that saved it"
        ) from None
    if not isinstance(value, nn.Module):
        raise CheckpointError(f"{path} holds a {type(value).__name__}; build the model with --factory or model=")
    require_unchanged(stamps)
    remember_origin(value, stamps)
    return value
