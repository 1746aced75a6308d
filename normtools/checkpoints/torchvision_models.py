"""Build a network from torchvision's registry, to fit a state dict. Nothing is downloaded."""

import difflib
import inspect
import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from normtools.checkpoints.backbones import own_tensors
from normtools.checkpoints.weights import State
from normtools.errors import CheckpointError, some
from normtools.formats.keys import COUNTER
from normtools.formats.manifest import Architecture, Preprocessing

PREFIX = "torchvision:"
# A manifest may set only these. Other arguments could fetch weights.
_ARGUMENTS = ("num_classes", "aux_loss", "aux_logits", "transform_input")
_FROZEN, _RESIZED = "frozen_backbone", "resized"


def build_torchvision(architecture: Architecture) -> nn.Module:
    builder = _builder(architecture.name)
    args = {key: value for key, value in architecture.args.items() if key in _ARGUMENTS}
    if "weights_backbone" in inspect.signature(builder).parameters:
        args["weights_backbone"] = None
    if "aux_logits" in args:
        args["init_weights"] = False  # Slow, and about to be overwritten.
    model: nn.Module = builder(weights=None, **args)
    if architecture.args.get(_FROZEN):
        _freeze(model.get_submodule("backbone"))
    for path, (outputs, inputs) in architecture.args.get(_RESIZED, {}).items():
        _resize(model.get_submodule(path), outputs, inputs)
    return model


def _resize(layer: Any, outputs: int, inputs: int) -> None:
    layer.weight = nn.Parameter(layer.weight.new_zeros(outputs, inputs, *layer.weight.shape[2:]))
    layer.bias = None if layer.bias is None else nn.Parameter(layer.bias.new_zeros(outputs))
    if isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = outputs, inputs
    else:
        layer.out_channels, layer.in_channels = outputs, inputs


def _builder(name: str) -> Any:
    from torchvision import models

    if name not in (known := models.list_models()):
        close = difflib.get_close_matches(name, known)
        remedy = f"did you mean {some(close)}?" if close else "check the name, or use --factory or model="
        raise CheckpointError(f"torchvision has no architecture called {name}; {remedy}")
    return models.get_model_builder(name)


def _freeze(backbone: nn.Module) -> None:
    """Replace BatchNorm with FrozenBatchNorm2d, as torchvision's detectors do with pretrained weights."""
    from torchvision.ops import FrozenBatchNorm2d

    for parent in list(backbone.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm2d):
                setattr(parent, name, FrozenBatchNorm2d(child.num_features))


def fitted_to(architecture: Architecture, state: State) -> Architecture:
    """Return the architecture with the classes, input channels, auxiliary heads and frozen layers of `state`."""
    args = _with_optional_parts(architecture, {part for key in state for part in key.split(".")})
    # A head's length is a multiple of the class count, such as four coordinates for each.
    models = [_skeleton(replace(architecture, args=args | {"num_classes": classes})) for classes in (2, 3)]
    two, three = ({key: tensor.shape for key, tensor in model.state_dict().items()} for model in models)
    heads = [key for key in two if two[key][:1] != three[key][:1] and key.endswith("weight")]
    found = _stored_shapes(own_tensors(models[0], state), [*heads, *[key for key in two if len(two[key]) > 3][:1]])
    if main := min((key for key in heads if key in found), key=lambda key: "aux" in key.lower(), default=None):
        args["num_classes"] = 2 + (found[main][0] - two[main][0]) // (three[main][0] - two[main][0])
    # Fine-tuning often replaces the main head alone, or the first convolution.
    for key, shape in found.items():
        outputs = two[key][0] + (args.get("num_classes", 2) - 2) * (three[key][0] - two[key][0])
        wanted = [shape[0], two[key][1]] if key in heads else [outputs, shape[1]]
        if wanted != [outputs, two[key][1]]:
            args.setdefault(_RESIZED, {})[key.removesuffix(".weight")] = wanted
    return replace(architecture, args=args)


def _with_optional_parts(architecture: Architecture, segments: set[str]) -> dict[str, Any]:
    """Return the arguments that switch on the parts named in `segments`, the pieces of the file's keys."""
    builder = _builder(architecture.name)
    args = {key: value for key, value in architecture.args.items() if key != _RESIZED}
    if "aux_loss" in inspect.signature(builder).parameters:
        args["aux_loss"] = "aux_classifier" in segments
    if builder.__module__.rpartition(".")[2] in ("googlenet", "inception"):
        args["aux_logits"] = bool(segments & {"aux1", "AuxLogits"})
        args.setdefault("transform_input", True)
    if ".detection." in builder.__module__ and "running_var" in segments and COUNTER not in segments:
        args[_FROZEN] = True
    return args


def _skeleton(architecture: Architecture) -> nn.Module:
    try:
        with torch.device("meta"):
            return build_torchvision(architecture)
    except (RuntimeError, NotImplementedError):  # Its constructor computes with tensors.
        return build_torchvision(architecture)


def _stored_shapes(state: State, keys: list[str]) -> dict[str, torch.Size]:
    return {key: state[key].shape for key in keys if key in state and state[key].ndim > 1}


def is_classifier(name: str) -> bool:
    from torchvision import models

    return name in models.list_models(models)


def preprocessing(name: str) -> Preprocessing | None:
    """Return the preprocessing of the architecture's default weights, with a square crop where it has none."""
    from torchvision import models

    builder, preset = _builder(name), models.get_model_weights(name).DEFAULT.transforms()
    if ".detection." in builder.__module__:  # These resize and normalise by themselves.
        return Preprocessing((3, 800, 800), (0.0,) * 3, (1.0,) * 3, "bilinear", 1.0, "center")
    if type(preset).__name__ not in ("ImageClassification", "SemanticSegmentation"):
        return None
    resized = preset.resize_size[0]
    side = getattr(preset, "crop_size", [resized])[0]
    share = side / resized
    if math.floor(side / share) < resized:  # The resize is computed back from it, and rounded down.
        share = math.nextafter(share, 0)
    return Preprocessing(
        (3, side, side), tuple(preset.mean), tuple(preset.std), preset.interpolation.value, share, "center"
    )
