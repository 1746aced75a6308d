"""Open a checkpoint as a model, strictly."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import nn

from normtools.checkpoints.architectures import (
    build,
    load_with_transformers,
    named,
    reshape,
    sized_for,
    timm_pretrained,
)
from normtools.checkpoints.origins import remember_origin
from normtools.checkpoints.pruning import require_widths_agree
from normtools.checkpoints.restoring import SavedModel, require_complete, restore
from normtools.checkpoints.unpickled import TRUST, unpickled_module
from normtools.checkpoints.weights import FileState, SeveralCopiesError, read_state
from normtools.data.model_info import timm_config, timm_preprocessing
from normtools.errors import ArgumentError, CheckpointError, some, warn
from normtools.formats.checkpoint import Checkpoint, open_checkpoint, open_edits
from normtools.formats.config import Description
from normtools.formats.locate import Source, locate
from normtools.formats.manifest import ASSUMABLE, Architecture, Manifest
from normtools.formats.weight_sets import Weights
from normtools.layers.history import set_description
from normtools.layers.walk import network_inside, require_eager, require_network

Factory = Callable[[], nn.Module]


class Opened(NamedTuple):
    """A loaded model, the statistics keys that its file lacked, and the name of the set of weights taken."""

    model: nn.Module
    missing_statistics: list[str]
    weights: str | None = None


def load(
    source: Source,
    *,
    arch: str | None = None,
    model: nn.Module | None = None,
    factory: Factory | None = None,
    weights: str | None = None,
    trust_pickle: bool = False,
    edits: Source | None = None,
) -> nn.Module:
    """Return the model in a checkpoint, with any saved edits replayed. Every tensor must be in the file.

    A model that is built here is on the CPU, in eval mode and in the file's dtypes.

    Args:
        source: A safetensors or torch file, a zip or tar with one, a model folder, a hub id, or a timm name.
        arch: A timm architecture or `torchvision:NAME`, for a file that names none. The head and the widths of
            pruned layers come from the weights.
        model: Load into this model instead. It keeps its device, dtype and mode, and is unchanged after an error.
        factory: A function that builds the model, for any other architecture.
        weights: Which state dict of a checkpoint to take: `ema`, `model`, its key, or a prefix with its dot.
        trust_pickle: Unpickle a module that was saved whole. That runs whatever code the file names.
        edits: A file that `save` wrote after a swap or fold, for a checkpoint from later training.

    Example:
        >>> nt.save(model, "model.safetensors")
        >>> model = nt.load("model.safetensors", model=model)
    """
    return open_model(
        source, arch=arch, model=model, factory=factory, weights=weights, trust_pickle=trust_pickle, edits=edits
    ).model


def open_model(
    source: Source,
    *,
    arch: str | None,
    model: nn.Module | None,
    factory: Factory | None,
    weights: str | None,
    trust_pickle: bool,
    edits: Source | None,
    lenient: bool = False,
) -> Opened:
    """Load a model as `load` does. With `lenient`, missing running statistics are reported and not refused."""
    given = sum(option is not None for option in (arch, model, factory))
    if given > 1:
        raise ArgumentError("arch, model and factory each say what the network is; give only one")
    if not isinstance(trust_pickle, bool):
        raise ArgumentError(f"trust_pickle is {trust_pickle!r}; give True or False")
    path, repeated = locate(source), None if edits is None else open_edits(edits)[0]
    if path is None:
        pretrained = timm_pretrained(os.fspath(source)).eval()
        description = Description(preprocessing=timm_preprocessing(timm_config(pretrained)))
        if not given and edits is None:
            set_description(pretrained, description)
            return Opened(pretrained, [])
        contents = SavedModel(pretrained.state_dict(), None, description)
    else:
        unpickle = trust_pickle and not given
        checkpoint, chosen = _choose_weights(path, source, weights, prefer_modules=unpickle)
        own = checkpoint.manifest_for(chosen)
        if own and repeated and _steps(own) != _steps(repeated) and (own.edits or chosen.modules):
            raise CheckpointError(f"{source} describes its own layers, and {edits} others; leave out --edits (edits=)")
        if chosen.modules and unpickle:
            return Opened(_network(unpickled_module(path, chosen)).eval(), [], chosen.name)
        description = _description(checkpoint, own_model=model is not None or factory is not None)
        contents = SavedModel(read_state(checkpoint, chosen), own, description, chosen)
    try:
        return _put_into_model(_with_edits(contents, repeated), source, arch, model, factory, lenient)
    except SeveralCopiesError as error:
        if path is None or len(checkpoint.sets) == 1:
            raise
        # Another state dict of the file may have the same prefixes.
        raise SeveralCopiesError([f"{chosen.place}.{prefix}" for prefix in error.args[0]]) from None


def _choose_weights(path: Path, source: Source, name: str | None, prefer_modules: bool) -> tuple[Checkpoint, Weights]:
    checkpoint = open_checkpoint(path)
    if checkpoint.manifest and checkpoint.manifest.content == "statistics":
        raise CheckpointError(
            f"{source} holds only statistics; add them to their model with 'normtools apply' or nt.apply"
        )
    if prefer_modules and name is None and (whole := [each for each in checkpoint.sets if each.modules]):
        checkpoint = checkpoint._replace(sets=whole)
    return checkpoint, checkpoint.weights(name)


def _description(checkpoint: Checkpoint, own_model: bool) -> Description:
    """Return the checkpoint's description. A config.json beside it is ignored if the caller builds the model."""
    return Description() if own_model and not checkpoint.manifest else checkpoint.describe()


def _put_into_model(
    contents: SavedModel,
    source: Source,
    arch: str | None,
    model: nn.Module | None,
    factory: Factory | None,
    lenient: bool,
) -> Opened:
    if model is not None:
        missing = restore(_network(model), contents, source, built=False, lenient=lenient)
    elif factory is not None:
        model = _from_factory(factory)
        missing = restore(model, contents, source, built=True, lenient=lenient)
        model.eval()
    else:
        architecture, description = _choose_architecture(contents, arch, source)
        contents = contents._replace(description=description)
        model, missing = _build(architecture, contents, source, lenient)
        if arch:
            _warn_of_guesses(model, architecture, source)
    if any(contents.description):
        set_description(model, contents.description)
    return Opened(model, missing, contents.weights and contents.weights.name)


def _steps(manifest: Manifest) -> list[tuple[object, ...]]:
    """Return the manifest's edits without their layer paths, which a wrapper changes."""
    return [(edit.op, edit.to, edit.groups) for edit in manifest.edits]


def _with_edits(contents: SavedModel, manifest: Manifest | None) -> SavedModel:
    """Add the manifest of the `edits=` file, and whatever of its description the checkpoint lacks."""
    if manifest is None or (contents.manifest and contents.manifest.edits):
        return contents
    architecture, preprocessing, labels = contents.description
    description = Description(
        architecture or manifest.architecture, preprocessing or manifest.preprocessing, labels or manifest.labels
    )
    return contents._replace(manifest=replace(manifest, values={}), description=description)


def _choose_architecture(contents: SavedModel, arch: str | None, source: Source) -> tuple[Architecture, Description]:
    description = contents.description
    known = description.architecture
    if arch is not None and (known is None or arch != _short_name(known)):
        usual, saved = named(arch), description if contents.manifest else Description()
        default = usual.preprocessing and replace(usual.preprocessing, assumed=ASSUMABLE)
        description = Description(usual.architecture, saved.preprocessing or default, saved.labels)
    if description.architecture is None:
        pickled = contents.weights and contents.weights.modules.get("")
        if pickled:
            raise CheckpointError(
                f"{source} holds a pickled {pickled.cls.name}, which needs its code to run; build the network with "
                f"--arch, --factory or model= to take only its state_dict. Or {TRUST}"
            )
        raise CheckpointError(
            f"{source} does not say what network it belongs to; give --arch NAME, --arch torchvision:NAME or "
            "--factory module:callable (arch= or model= in Python)"
        )
    return sized_for(description, description.architecture, contents.state)


def _warn_of_guesses(model: nn.Module, architecture: Architecture, source: Source) -> None:
    if architecture.args.get("num_classes") == 0 or getattr(model, "num_classes", None) == 0:
        warn(f"{source} has no classifier of {architecture.name}, so the model has none and returns features")
    if architecture.args.get("transform_input"):
        warn(f"{architecture.name} gets transform_input=True, as its published weights do; otherwise use --factory")


def _short_name(architecture: Architecture) -> str:
    name = architecture.name.split(".")[0]
    return f"torchvision:{name}" if architecture.library == "torchvision" else name


def _build(
    architecture: Architecture, contents: SavedModel, source: Source, lenient: bool
) -> tuple[nn.Module, list[str]]:
    if architecture.library == "transformers" and contents.manifest is None:
        model, missing = load_with_transformers(architecture, contents.state, source)
        require_complete(missing, source, lenient)
        remember_origin(model, contents.state.stamps if isinstance(contents.state, FileState) else {})
        return model.eval(), missing
    model = build(contents.description, architecture)
    pruned = reshape(model, architecture, contents.state)
    missing = restore(model, contents, source, built=True, lenient=lenient)
    model.eval()
    if pruned:
        set_description(model, contents.description)  # It has the input size.
        require_widths_agree(model, architecture.name, source)
        if not (contents.manifest and contents.manifest.architecture == architecture):
            warn(f"took {source} as a pruned {architecture.name}, since it has fewer channels in {some(pruned)}")
    return model, missing


def _from_factory(factory: Factory) -> nn.Module:
    model: object = factory()
    if not isinstance(model, nn.Module):
        remedy = network_inside(model) or "make it return a torch.nn.Module"
        raise ArgumentError(f"the factory returned {type(model).__name__}; {remedy}")
    return _network(model)


def _network(model: nn.Module) -> nn.Module:
    require_eager(model)
    require_network(model)
    return model
