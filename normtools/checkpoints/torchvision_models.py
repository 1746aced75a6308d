"""Build a network from torchvision's registry, to fit a state dict. Nothing is downloaded."""

import difflib
import inspect
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from normtools.checkpoints.weights import find_tensor
from normtools.errors import CheckpointError, some
from normtools.formats.keys import COUNTER
from normtools.formats.manifest import Architecture, Preprocessing

PREFIX = "torchvision:"
# A manifest may set only these. Other arguments could fetch weights.
_ARGUMENTS = ("num_classes", "aux_loss", "aux_logits", "transform_input")
_FROZEN = "frozen_backbone"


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
    return model


def _builder(name: str) -> Any:
    from torchvision import models

    if name not in (known := models.list_models()):
        close = difflib.get_close_matches(name, known)
        remedy = f"did you mean {some(close)}?" if close else "check the name, or use --factory or model="
        raise CheckpointError(f"torchvision has no architecture called {name}; {remedy}")
    return models.get_model_builder(name)


def _freeze(backbone: nn.Module) -> None:
    """As torchvision's detectors do whenever they are given pretrained weights."""
    from torchvision.ops import FrozenBatchNorm2d

    for parent in list(backbone.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm2d):
                setattr(parent, name, FrozenBatchNorm2d(child.num_features))


def fitted_to(architecture: Architecture, state: Mapping[str, Tensor]) -> Architecture:
    """With the class count, auxiliary heads and frozen layers that the weights show."""
    builder, args = _builder(architecture.name), dict(architecture.args)
    parts = {part for key in state for part in key.split(".")}
    if "aux_loss" in inspect.signature(builder).parameters:
        args["aux_loss"] = "aux_classifier" in parts
    if builder.__module__.rpartition(".")[2] in ("googlenet", "inception"):
        args["aux_logits"] = bool(parts & {"aux1", "AuxLogits"})
        args.setdefault("transform_input", True)
    if ".detection." in builder.__module__ and "running_var" in parts and COUNTER not in parts:
        args[_FROZEN] = True

    def shapes(classes: int) -> dict[str, torch.Size]:
        sized = replace(architecture, args=args | {"num_classes": classes})
        try:
            with torch.device("meta"):
                model = build_torchvision(sized)
        except (RuntimeError, NotImplementedError):  # Its constructor computes with tensors.
            model = build_torchvision(sized)
        return {key: tensor.shape for key, tensor in model.state_dict().items()}

    # A head's length is a multiple of the class count, such as four coordinates for each.
    two, three = shapes(2), shapes(3)
    for key in (key for key in two if two[key][:1] != three[key][:1]):
        if (found := find_tensor(state, key)) is not None and found.ndim:
            args["num_classes"] = 2 + (len(found) - two[key][0]) // (three[key][0] - two[key][0])
            break
    return replace(architecture, args=args)


def preprocessing(name: str) -> Preprocessing | None:
    """That of the architecture's default weights. What they leave rectangular is cropped to a square."""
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
