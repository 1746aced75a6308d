"""Modules that were pickled whole. Only here may a file's code run, if the user has asked for that by name."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from normtools.errors import CheckpointError, brief, some, warn
from normtools.formats.keys import join
from normtools.formats.storage import are_sizes
from normtools.formats.weight_sets import Weights
from normtools.layers.walk import walk

_GEOMETRY = ("kernel_size", "stride", "padding", "dilation")
TRUST = (
    "--trust-pickle (trust_pickle=True) unpickles it, which runs whatever code the file names, with your rights. "
    "Give that only for a file whose author you trust"
)


def warn_of_other_layers(model: nn.Module, weights: Weights, match: tuple[str, str], source: object) -> None:
    """Warn if the pickled module's classes or strides differ from those of the model that takes its weights.

    `match` is one key of the model and the file's key for the same tensor, which gives the file's prefix.
    """
    prefix, differences = match[1].removesuffix(match[0]).removesuffix("."), []
    for path, module in walk(model):
        pickled = weights.modules.get(join(prefix, path))
        if pickled is None or pickled.children or "Drop" in pickled.cls.name + type(module).__name__:
            continue
        if pickled.cls.name != type(module).__name__:
            differences.append(f"{path} is a {pickled.cls.name}")
        for name in _GEOMETRY:
            value = pickled.settings.get(name)
            if (type(value) is int or are_sizes(value)) and getattr(module, name, value) != value:
                differences.append(f"{path} has the {name} {value}")
    if differences:
        warn(
            f"the module in {source} differs from the one that its weights were loaded into: {some(differences)}; "
            "build the same network, or use --trust-pickle"
        )


def unpickled_module(path: Path, weights: Weights) -> nn.Module:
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
    return value
