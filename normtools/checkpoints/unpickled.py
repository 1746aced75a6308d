"""The one place where a file's code may run, and only if the user has asked for that by name."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from normtools.errors import CheckpointError, brief
from normtools.formats.state_dicts import Weights

TRUST = (
    "--trust-pickle (trust_pickle=True) unpickles it, which runs whatever code the file names, with your rights. "
    "Give that only for a file whose author you trust"
)


def unpickled_module(path: Path, weights: Weights) -> nn.Module:
    try:
        with path.open("rb") as file:  # Given a path, torch.load would go by its extension.
            value: Any = torch.load(file, map_location="cpu", weights_only=False)
        for step in weights.route:
            indexed = isinstance(value, (Mapping, Sequence))
            value = value[step] if indexed else getattr(value, str(step))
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
