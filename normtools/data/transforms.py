"""Resize and normalise decoded images as the model expects."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from normtools.data.model_info import (
    build_processor,
    first_layer,
    for_channels,
    image_channels,
    image_processor,
    preprocessing_of,
)
from normtools.data.processors import USUAL_CROP, adapted, config_of, normalisation
from normtools.data.samples import Guess
from normtools.errors import ArgumentError, DataError
from normtools.formats.listing import caseless
from normtools.formats.manifest import Preprocessing
from normtools.layers.history import description_of, set_description

INTERPOLATIONS = ("bicubic", "bilinear", "nearest", "box", "hamming", "lanczos")
CROP_MODES = ("center", "squash", "border")
NOTICEABLY_LARGER = 1.5  # Of the sides of images.
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def resolve_preprocessing(model: nn.Module, overrides: dict[str, Any], image_files: bool = True) -> Preprocessing:
    """Return complete settings: the model's, with the given ones on top. Only image files go through a processor."""
    settings = _overridden(model, overrides, image_files)
    if settings.processor:
        return settings
    if settings.input_size is None and isinstance(first_layer(model), nn.Linear):
        raise DataError(
            "folders and CSV files list images, but the model begins with a linear layer; save a table as an .npz "
            "file with x and y, or for images give --input-size, --mean and --std (input_size=, mean= and std=)"
        )
    if settings.input_size is None:
        raise DataError(
            "the model does not say how to preprocess images; give --input-size, --mean, --std and --crop-pct "
            "(input_size=, mean=, std= and crop_pct= in Python)"
        )
    missing: dict[str, Any] = {name: usual for name, usual in _IMAGENET.items() if not getattr(settings, name)}
    return for_channels(replace(settings, **missing, assumed=(*settings.assumed, *missing)))


def record_preprocessing(model: nn.Module, overrides: dict[str, Any]) -> None:
    """Note the given settings on the model, where saving finds them."""
    if any(value is not None for value in overrides.values()):
        old, settings = description_of(model), _overridden(model, overrides, image_files=True)
        if old.preprocessing and not settings.processor:  # Saving adapts it.
            settings = replace(settings, processor=old.preprocessing.processor)
        set_description(model, old._replace(preprocessing=settings))


def described(settings: Preprocessing, resized: bool) -> str:
    """Return the settings in words, for a report."""
    if settings.processor:
        return "the model's image processor"
    colours = f"mean {_listed(settings.mean)} and std {_listed(settings.std)}"
    if not (resized and settings.input_size):
        return colours
    crop = f"{settings.crop_mode or 'center'} crop of {settings.crop_pct or USUAL_CROP:.3g}"
    crop += "" if _states_crop(settings) else " unless they had that size"
    return f"size {_listed(settings.input_size[1:])}, {settings.interpolation or 'bicubic'}, {crop}, {colours}"


def guesses_in(settings: Preprocessing) -> list[Guess]:
    """Return the settings that nobody has stated, as the options that would state them."""
    values = {"input_size": (settings.input_size or ())[1:], "mean": settings.mean, "std": settings.std}
    values = {name: own for name, own in values.items() if name in settings.assumed}
    if "input_size" in values:
        values["crop_pct"] = (settings.crop_pct or USUAL_CROP,)
    options = [f"--{name.replace('_', '-')} {_listed(own)}" for name, own in values.items()]
    remedy = f"give those options as in training ({', '.join(f'{name}=' for name in values)} in Python)"
    return [Guess(" ".join(options), remedy, "input_size" in values)] if options else []


def model_guesses(model: nn.Module) -> list[Guess]:
    """Return what was guessed about the model's own treatment of its input when `arch=` built it."""
    architecture = description_of(model).architecture
    if not (architecture and architecture.library == "torchvision" and architecture.args.get("transform_input")):
        return []
    remedy = (
        f"build it with --factory torchvision.models:{architecture.name} --factory-arg transform_input=True or False"
    )
    return [Guess("transform_input=True", remedy)]


def _listed(values: Sequence[float] | None) -> str:
    return ",".join(f"{value:g}" for value in values or ())


def _overridden(model: nn.Module, overrides: dict[str, Any], image_files: bool) -> Preprocessing:
    """Return the model's own settings with the given ones on top, as far as either says."""
    overrides = _as_fields(model, overrides)
    try:
        given = Preprocessing(**overrides)
    except ValueError as error:
        raise ArgumentError(f"{error}; correct it") from None
    own = preprocessing_of(model) or Preprocessing()
    assumed = tuple(name for name in own.assumed if name not in overrides)
    settings = replace(own, **overrides, processor=None, assumed=assumed)
    if own.input_size is None and (processor := image_processor(model)) is not None:
        if overrides.keys() <= {"pixel_max"}:
            return Preprocessing(processor=config_of(processor), pixel_max=settings.pixel_max)
        if image_files and _processor_can_take(given) and (config := adapted(processor, given)):
            return Preprocessing(processor=config, pixel_max=settings.pixel_max)
        if not (given.mean and given.std):
            mean, std = normalisation(processor) if image_channels(model) in (3, None) else _declared(processor)
            settings = replace(settings, mean=given.mean or mean, std=given.std or std)
    if settings.input_size is None:
        return settings
    channels = settings.input_size[0]
    for name in _IMAGENET:
        if (values := getattr(given, name)) is not None and len(values) not in (1, channels):
            raise ArgumentError(f"{name} has {len(values)} values; give 1, or one for each of {channels} channels")
    return for_channels(settings)


def _as_fields(model: nn.Module, options: dict[str, Any]) -> dict[str, Any]:
    """The options that were given, in the form that `Preprocessing` holds."""
    fields = {name: value for name, value in options.items() if value is not None}
    if "input_size" in fields:
        size = tuple(int(n) for n in _numbers(fields["input_size"]))
        size = size * 2 if len(size) == 1 else size
        fields["input_size"] = (image_channels(model) or 3, *size) if len(size) == 2 else size
    return fields | {name: _numbers(fields[name]) for name in ("mean", "std") if name in fields}


def _processor_can_take(given: Preprocessing) -> bool:
    return not (given.crop_pct or given.crop_mode) and (given.interpolation or "bicubic") in INTERPOLATIONS


def _declared(processor: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    return _numbers(processor.image_mean), _numbers(processor.image_std)


def _numbers(values: Any) -> tuple[float, ...]:
    return tuple(np.atleast_1d(np.asarray(values, dtype=float)).tolist())


def normalise(pixels: Tensor, settings: Preprocessing, white: float = 255) -> Tensor:
    """Scale channels-first pixels to 0–1, and apply the mean and deviation."""
    shape = (-1, *[1] * (pixels.ndim - 1))
    mean, std = (torch.tensor(values, device=pixels.device).view(shape) for values in (settings.mean, settings.std))
    return pixels.float().div(white).sub_(mean).div_(std)


def resizing(settings: Preprocessing) -> Any:
    """Return timm's function from an image to its resized and cropped bytes, with the channels first."""
    from timm.data import create_transform

    interpolation = caseless(settings.interpolation or "bicubic").strip(" .")
    crop_mode = caseless(settings.crop_mode or "center").strip(" .")
    for value, choices in ((interpolation, INTERPOLATIONS), (crop_mode, CROP_MODES)):
        if value not in choices:
            raise ArgumentError(f"the preprocessing setting {value!r} is unknown; choose from {', '.join(choices)}")
    transform = create_transform(
        settings.input_size,
        mean=settings.mean,
        interpolation=interpolation,
        crop_pct=settings.crop_pct,
        crop_mode=crop_mode,
        use_prefetcher=True,
    )
    if _states_crop(settings) or not settings.input_size:
        return transform
    ready = settings.input_size[:0:-1]  # Such images were prepared for the model, as CIFAR's are.
    return lambda image: transform.transforms[-1](image) if image.size == ready else transform(image)


def _states_crop(settings: Preprocessing) -> bool:
    return settings.crop_pct is not None and "crop_pct" not in settings.assumed


class Transform:
    """Preprocesses images in two steps: `resize` runs in threads, and `finish` uses torch, which has its own."""

    def __init__(self, model: nn.Module, settings: Preprocessing) -> None:
        self._settings = settings
        self._processor = build_processor(settings.processor) if settings.processor else None
        channels = settings.input_size[0] if settings.input_size else image_channels(model) or 3
        if channels not in _MODES:
            raise DataError(f"the model takes {channels} channels, which image files do not have; give an array file")
        self.mode = _MODES[channels]
        if self._processor is None:
            self._resize = resizing(settings)

    def resize(self, image: Image.Image) -> Any:
        return image if self._processor is not None else self._resize(image)

    def nbytes(self, resized: Any) -> int:
        return int(4 * resized.width * resized.height if self._processor is not None else resized.nbytes)

    def finish(self, resized: Sequence[Any]) -> Tensor | list[Tensor]:
        """Normalise resized images into a batch. With a processor it is a list, since their sizes may differ."""
        if self._processor is None:
            pixels = torch.as_tensor(np.stack(resized), device="cpu")
            return normalise(pixels.transpose(0, 1), self._settings).transpose(0, 1).contiguous()
        return [self._processor(image, return_tensors="pt")["pixel_values"][0] for image in resized]
