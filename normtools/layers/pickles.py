"""Read torch files without running any code in them."""

import argparse
import re
import warnings
import zipfile
from pathlib import Path, PosixPath, WindowsPath
from typing import Any

import numpy as np
import torch

from normtools.errors import CheckpointError, brief


def _harmless() -> list[Any]:
    """Plain data that training scripts save next to weights: arguments, paths and numpy scores."""
    scalar = np.float64(0).__reduce__()[0]
    dtypes = [type(np.dtype(name)) for name in ("float64", "float32", "int64", "int32", "bool")]
    names = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    return [argparse.Namespace, PosixPath, WindowsPath, np.dtype, *dtypes, *names]


def read_torch_file(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        try:
            with zipfile.ZipFile(path) as archive:
                names = archive.namelist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            names = []
        if any(name.endswith("/constants.pkl") for name in names):
            raise CheckpointError(
                f"{path} is a TorchScript archive, whose layers are sealed; save the eager model's state_dict()"
            )
    already = torch.serialization.get_safe_globals()  # The context manager would remove these on exit.
    try:
        with torch.serialization.safe_globals([g for g in _harmless() if g not in already]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with path.open("rb") as file:  # Given a path, torch.load would go by its extension.
                return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can fail with any type.
        remedy = (
            "if you trust it, load it yourself and save only its tensors, as in torch.save(model.state_dict(), path)"
        )
        if needed := re.search(r"GLOBAL (\S+)", str(error)):
            raise CheckpointError(f"{path} needs code ({needed[1]}) to load, which is never run; {remedy}") from None
        if "Unsupported operand" in str(error) or "weights_only" in str(error):
            raise CheckpointError(
                f"{path} is damaged, or a pickle that cannot be read without running it; {remedy}"
            ) from None
        raise CheckpointError(
            f"{path} is truncated or not a torch file ({brief(error)[:80]}); download or save it again"
        ) from None
