"""Write a model's manifest, naming an architecture only if that rebuilds the same network."""

import json
import re
from dataclasses import replace
from typing import Any

from torch import nn

from normtools.checkpoints.architectures import reshape, sized_for, skeleton
from normtools.checkpoints.replaying import replay
from normtools.checkpoints.weights import State, plain_keys
from normtools.data.model_info import class_names, head_size, image_processor, preprocessing_of, timm_config
from normtools.data.processors import config_of, nearest
from normtools.data.transforms import Transform
from normtools.errors import NormToolsError
from normtools.formats.config import Description
from normtools.formats.manifest import Architecture, Manifest, Preprocessing
from normtools.layers.catalog import has_own_forward
from normtools.layers.config_edits import with_edits
from normtools.layers.history import all_edits, description_of, measured_values_by_layer
from normtools.layers.records import record
from normtools.layers.walk import is_transformers, norms, unwrap, walk
from normtools.running.transaction import transaction

# Settings that do not change what the network computes in eval mode. A file does not show a folded norm's num_features.
_IRRELEVANT = re.compile(
    r"training|momentum|inplace|fused_attn|name_or_path|num_(classes|labels|features)|.*(drop|checkpointing).*"
)
_IDLE_IN_EVAL = re.compile(r"Identity|\w*Drop(out|Path|Block)\w*")


def _preprocessing(model: nn.Module) -> Preprocessing | None:
    """Return the preprocessing to save. For a transformers model it includes an image processor's config."""
    settings = preprocessing_of(model)
    if settings and settings.input_size:
        settings = replace(settings, processor=None)
        if is_transformers(model) and settings.mean and len(settings.mean) == 3 and settings.std:
            ours = Transform(model, settings)
            config = nearest(image_processor(model), settings, lambda image: ours.finish([ours.resize(image)])[0])
            settings = replace(settings, processor=config)
    elif processor := image_processor(model):
        settings = Preprocessing(processor=config_of(processor), pixel_max=settings.pixel_max if settings else None)
    return settings


def build_manifest(model: nn.Module, state: State) -> Manifest:
    settings, labels = _preprocessing(model), class_names(model)
    stale = labels and head_size(model) not in (None, len(labels))
    manifest = Manifest(
        preprocessing=settings,
        labels=None if is_transformers(model) or stale else labels,
        norms=tuple(map(record, norms(model))),
        edits=all_edits(model),
        values=measured_values_by_layer(norms(model)),
    )
    for guess in _guesses(unwrap(model)):
        try:
            architecture, description = sized_for(Description(guess, settings), guess, state)
            rebuilt = skeleton(description, architecture)
            reshape(rebuilt, architecture, state)
            with transaction(rebuilt) as changes:
                replay(changes, rebuilt, manifest, momentum=True)
        except NormToolsError:
            continue
        if _same_network(rebuilt, model, state):
            return replace(manifest, architecture=architecture)
    return manifest


def is_pruned(manifest: Manifest, state: State) -> bool:
    """Return True if the tensors are narrower than the manifest's architecture."""
    architecture = manifest.architecture
    if architecture is None or architecture.library == "transformers":
        return False
    return bool(reshape(skeleton(Description(), architecture), architecture, state))


def transformers_architecture(model: Any) -> Architecture:
    config = with_edits(json.loads(model.config.to_json_string(use_diff=False)), None)
    config.pop("_name_or_path", None)
    settings = getattr(model, "generation_config", None)
    return Architecture(
        "transformers", type(model).__name__, config, settings and json.loads(settings.to_json_string())
    )


def _guesses(model: Any) -> list[Architecture]:
    """Return the architectures that might rebuild the model, the likeliest first."""
    if is_transformers(model):
        return [transformers_architecture(model)]
    guesses = [known] if (known := description_of(model).architecture) else []
    if name := timm_config(model).get("architecture"):
        args = {}
        if size := getattr(model, "_model_args", {}).get("img_size"):
            args["img_size"] = size
        pool = getattr(model, "global_pool", None) or getattr(getattr(model, "head", None), "global_pool", None)
        pool = getattr(pool, "pool_type", pool)
        guesses.append(Architecture("timm", name, args))
        guesses += [Architecture("timm", name, args | {"global_pool": pool})] if isinstance(pool, str) else []
    return guesses


def _same_network(rebuilt: nn.Module, model: nn.Module, state: State) -> bool:
    shapes = {key: tensor.shape for key, tensor in rebuilt.state_dict().items()}
    if shapes != {key: tensor.shape for key, tensor in state.items()}:
        return False
    buffers = dict(model.named_buffers())
    unsaved = {name: buffers[key].shape for key, name in plain_keys(model, buffers).items()}
    if unsaved != {name: buffer.shape for name, buffer in rebuilt.named_buffers()}:
        return False
    ours, theirs = (
        {name: m for name, m in walk(n) if not _IDLE_IN_EVAL.fullmatch(type(m).__name__)} for n in (rebuilt, model)
    )
    return ours.keys() == theirs.keys() and all(_same_module(module, theirs[name]) for name, module in ours.items())


def _same_module(rebuilt: nn.Module, real: nn.Module) -> bool:
    if type(rebuilt) is not type(real) or (has_own_forward(real) and not has_own_forward(rebuilt)):
        return False
    names = [name for name in vars(rebuilt) if not name.startswith("_") and not _IRRELEVANT.fullmatch(name)]
    return all(_setting(vars(rebuilt)[name]) == _setting(vars(real).get(name)) for name in names)


def _setting(value: object) -> object:
    """Return a comparable form of an attribute: plain values as they are, functions by name, all else equal."""
    if isinstance(value, (list, tuple)):
        return [_setting(item) for item in value]
    return value if isinstance(value, (int, float, str, type(None))) else getattr(value, "__qualname__", ...)
