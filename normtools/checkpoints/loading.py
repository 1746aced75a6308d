"""Open a checkpoint as a model, strictly."""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from normtools.checkpoints.architectures import build, from_published, sized_for, timm_pretrained
from normtools.checkpoints.replaying import replay
from normtools.checkpoints.weights import State, fit_state, read_state
from normtools.errors import ArgumentError, CheckpointError, brief, some, warn
from normtools.formats.checkpoint import Checkpoint, open_checkpoint
from normtools.formats.config import Description
from normtools.formats.keys import STATISTICS
from normtools.formats.locate import Source, locate
from normtools.formats.manifest import Architecture, Manifest
from normtools.layers.history import set_description
from normtools.layers.state import transaction
from normtools.layers.walk import require_eager

Factory = Callable[[], nn.Module]


class Loaded(NamedTuple):
    model: nn.Module
    missing_statistics: list[str]


def load(
    source: Source,
    *,
    arch: str | None = None,
    model: nn.Module | None = None,
    factory: Factory | None = None,
    weights: str | None = None,
) -> nn.Module:
    """Return the model in a checkpoint, with any saved edits replayed. Every tensor must be in the file.

    A model that is built here is on the CPU, in eval mode and in the file's dtypes.

    Args:
        source: A safetensors or torch file, a model folder, a hub id, or the name of a pretrained timm model.
        arch: A timm architecture, for a file that names none. Head size and input channels come from the weights.
        model: Load into this model instead. It keeps its device, dtype and mode, and is unchanged after an error.
        factory: A function that builds the model, for architectures that timm does not have.
        weights: Which state dict of a training checkpoint to take: `ema`, `model`, or its key.

    Example:
        >>> nt.save(model, "model.safetensors")
        >>> model = nt.load("model.safetensors", model=model)
    """
    return open_model(source, arch=arch, model=model, factory=factory, weights=weights).model


def open_model(
    source: Source,
    *,
    arch: str | None,
    model: nn.Module | None,
    factory: Factory | None,
    weights: str | None,
    lenient: bool = False,
) -> Loaded:
    """`lenient` reports missing running statistics instead of refusing them."""
    if sum(option is not None for option in (arch, model, factory)) > 1:
        raise ArgumentError("arch, model and factory each say what the network is; give only one")
    path = locate(source)
    if path is None:
        pretrained = timm_pretrained(os.fspath(source)).eval()
        if arch is None and model is None and factory is None:
            return Loaded(pretrained, [])
        state, manifest, description = pretrained.state_dict(), None, Description()
    else:
        checkpoint = open_checkpoint(path)
        manifest = checkpoint.manifest
        if manifest and manifest.content == "statistics":
            raise CheckpointError(
                f"{source} holds only statistics; add them to their model with 'normtools apply' or nt.apply"
            )
        state, description = (
            read_state(checkpoint, weights),
            _description(checkpoint, model is None and factory is None),
        )

    if model is not None:
        require_eager(model)
        missing = _fill(model, state, manifest, source, built=False, lenient=lenient)
    else:
        description = description if factory else _settle_architecture(description, arch, state, source)
        architecture = None if factory else description.architecture
        if architecture and architecture.library == "transformers" and manifest is None:
            model, missing = from_published(architecture, state, source)
            _require_complete(missing, source, lenient)
        else:
            model = build(description, architecture) if architecture else _from_factory(factory)
            missing = _fill(model, state, manifest, source, built=True, lenient=lenient)
        if arch and architecture and architecture.args.get("num_classes") == 0:
            warn(f"{source} has no classifier, so the model is built without one and returns features")
        model.eval()
    if any(description):
        set_description(model, description)
    return Loaded(model, missing)


def _description(checkpoint: Checkpoint, needed: bool) -> Description:
    """A config.json that happens to lie beside the file says nothing about a model that the runner built."""
    return checkpoint.describe() if needed or checkpoint.manifest else Description()


def _settle_architecture(description: Description, arch: str | None, state: State, source: Source) -> Description:
    known = description.architecture
    if arch is not None and (known is None or known.name.split(".")[0] != arch):
        description = Description(Architecture("timm", arch))
    if description.architecture is None:
        raise CheckpointError(
            f"{source} does not say what network it belongs to; give --arch NAME or --factory module:callable "
            "(arch= or model= in Python)"
        )
    return sized_for(description, description.architecture, state)


def _from_factory(factory: Factory | None) -> nn.Module:
    model = factory() if factory else None
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"the factory returned {type(model).__name__}; make it return a torch.nn.Module")
    require_eager(model)
    return model


def _fill(
    model: nn.Module, state: State, manifest: Manifest | None, source: Source, *, built: bool, lenient: bool
) -> list[str]:
    with transaction(model) as changes:
        if manifest:
            replay(changes, model, manifest, momentum=built)
        fitted, missing = fit_state(state, model, source)
        _require_complete(missing, source, lenient)
        own = {
            key: t
            for key, t in model.state_dict(keep_vars=True).items()
            if key in fitted and not nn.parameter.is_lazy(t)
        }
        if hollow := [key for key, tensor in own.items() if tensor.is_meta or fitted[key].is_meta]:
            raise CheckpointError(f"{hollow[0]} is on the meta device, which holds no values; use a real device")
        if built:
            _take_dtypes(model, own, fitted)
        else:
            for tensor in own.values():
                changes.remember(tensor)
        try:
            with torch.inference_mode(any(tensor.is_inference() for tensor in own.values())), torch.no_grad():
                model.load_state_dict(fitted, strict=False)
        except RuntimeError as error:
            raise CheckpointError(
                f"{source} does not fit the model ({brief(error)}); check --arch, --factory or model="
            ) from None
    return missing


def _require_complete(missing: list[str], source: Source, lenient: bool) -> None:
    if others := [key for key in missing if not key.endswith(STATISTICS)]:
        raise CheckpointError(
            f"{source} does not fit the model: it lacks {some(others)}; check --arch, --factory or model="
        )
    if missing and not lenient:
        raise CheckpointError(
            f"{source} lacks running statistics ({some(missing, 2)}); save state_dict() rather than the parameters, "
            "or load it with load_state_dict(strict=False) and recalibrate"
        )


def _take_dtypes(model: nn.Module, own: dict[str, Tensor], fitted: State) -> None:
    floats = {
        key: fitted[key].dtype for key, t in own.items() if t.is_floating_point() and fitted[key].is_floating_point()
    }
    if len(dtypes := set(floats.values())) == 1 and (dtype := dtypes.pop()) != torch.float32:
        model.to(dtype)  # Also reaches buffers that are not saved, such as blur filters.
        return
    for key, dtype in floats.items():
        own[key].data = own[key].data.to(dtype)
