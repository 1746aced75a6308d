"""Read a checkpoint's tensor table, manifest and description for `inspect` and `diff`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from normtools.errors import CheckpointError
from normtools.formats.checkpoint import open_checkpoint
from normtools.formats.keys import by_module
from normtools.inspection.files import Contents

if TYPE_CHECKING:
    from torch import nn


def transformers_file_paths(subject: nn.Module | Contents) -> dict[str, str]:
    """Map each layer that `save_pretrained` renames to its path in the file. Empty for other libraries."""
    if isinstance(subject, Contents):
        architecture = subject.description.architecture
        if subject.manifest and subject.manifest.published:
            return subject.manifest.published
        if architecture is None or architecture.library != "transformers":
            return {}
        from normtools.checkpoints.architectures import skeleton

        try:
            subject = skeleton(subject.description, architecture)
        except CheckpointError:  # Without the library, the keys are all that there is to go by.
            return {}
    from normtools.checkpoints.transformers_keys import file_paths

    return file_paths(subject)


def read_contents(path: Path, weights: str | None, optional: bool = False) -> Contents:
    """Read the set of weights with this name. With `optional`, a file's only set is taken under any name."""
    checkpoint = open_checkpoint(path)
    try:
        chosen = checkpoint.weights(weights)
    except CheckpointError:
        if len(checkpoint.sets) > 1 or (checkpoint.is_torch and not optional):
            raise
        chosen = checkpoint.sets[0]
    contents = Contents(chosen, checkpoint.manifest, checkpoint.describe())
    manifest = contents.manifest
    if manifest and contents.description.architecture and not manifest.published:
        stored = by_module(contents.weights.tensors)
        if any(norm.name not in stored for norm in manifest.norms):  # A Trainer saves under the published keys.
            paths = {name: path for name, path in transformers_file_paths(contents).items() if path in stored}
            return contents._replace(manifest=replace(manifest, published=paths))
    return contents
