"""Translate between our preprocessing settings and transformers' image processors.

Each processor class spells sizes in its own way and ignores what it does not know, so results are tried on an image.
"""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from normtools.errors import DataError, warn
from normtools.formats.manifest import Preprocessing

Fields = dict[str, Any]
USUAL_CROP = 0.875
_NOTICEABLE = 0.15  # A mean difference, in the units of a normalised image.


def config_of(processor: Any) -> Fields:
    config: Fields = json.loads(processor.to_json_string())
    return config


def adapted(processor: Any, given: Preprocessing) -> Fields | None:
    """Return the processor's config with the given size, normalisation and interpolation. None if it can't be."""
    fields, spellings = _colours(given), [Fields()]
    if given.input_size:
        _, height, width = given.input_size
        exact, config = {"height": height, "width": width}, config_of(processor)
        spellings = [{"size": {"shortest_edge": height}}] if "crop_pct" in config else []
        if config.get("do_center_crop") and isinstance(crop := config.get("crop_size"), dict) and "height" in crop:
            ratio = max(height / crop["height"], width / crop["width"])
            size = {name: round(side * ratio) for name, side in config.get("size", {}).items() if side}
            spellings = [{"size": size, "crop_size": exact}]
        spellings.append({"size": exact})
    for spelling in spellings:
        changed, pixels = _tried(processor, fields | spelling)
        if pixels is not None and given.input_size in (None, tuple(pixels.shape)):
            return config_of(changed)
    return None


def normalisation(processor: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Measure the mean and deviation that a processor applies. Some skip theirs, or apply one twice."""
    black, white, red = (_centre(processor, colour) for colour in ("black", "white", "red"))
    std = 1 / (white - black)
    if not torch.allclose((red - black) * std, torch.tensor([1.0, 0, 0], device="cpu").double(), atol=0.01):
        raise DataError(
            "the model's image processor reorders or mixes colours, which a mean and a deviation cannot; give image "
            "files without crop options, or floats that the processor has prepared"
        )
    return tuple(round(v, 6) for v in (-black * std).tolist()), tuple(round(v, 6) for v in std.tolist())


def nearest(own: Any, settings: Preprocessing, ours: Callable[[Image.Image], Tensor]) -> Fields | None:
    """Return the processor config whose output is closest to `ours`, preferably of the model's `own` class."""
    import transformers

    expected = ours(_test_image())
    for base in ([own] if own else []) + [transformers.BitImageProcessor()]:
        tried = [
            _tried(base, _colours(settings) | fields) for fields in _spellings(settings, hasattr(base, "crop_pct"))
        ]
        gaps = {p: float((x - expected).abs().mean()) for p, x in tried if x is not None and x.shape == expected.shape}
        if gaps:
            if min(gaps.values()) > _NOTICEABLE:
                warn(f"{type(base).__name__} cannot express these preprocessing settings, so the saved one differs")
            return config_of(min(gaps, key=gaps.__getitem__))
    return None


def _spellings(settings: Preprocessing, has_crop_pct: bool) -> list[Fields]:
    _, height, width = settings.input_size or ()
    share = settings.crop_pct or USUAL_CROP
    exact = {"height": height, "width": width}
    larger = {name: math.floor(side / share) for name, side in exact.items()}
    sizes = ({"shortest_edge": max(larger.values())}, larger)
    cropped = [{"size": size, "do_center_crop": True, "crop_size": exact} for size in sizes]
    by_share = [{"size": {"shortest_edge": height}, "crop_pct": share}] if has_crop_pct else []
    common = {"do_resize": True} | ({} if settings.interpolation else {"resample": int(Image.Resampling.BICUBIC)})
    return [common | fields for fields in (*by_share, *cropped, {"size": exact, "do_center_crop": False})]


def _colours(settings: Preprocessing) -> Fields:
    fields: Fields = {}
    for name, values in (("image_mean", settings.mean), ("image_std", settings.std)):
        if values:
            fields |= {name: list(values * 3 if len(values) == 1 else values), "do_normalize": True}
    if settings.interpolation:
        fields["resample"] = int(Image.Resampling[settings.interpolation.strip(" .").upper()])
    return fields


def _tried(processor: Any, fields: Fields) -> tuple[Any, Tensor | None]:
    try:
        changed = type(processor).from_dict(config_of(processor) | fields)
        return changed, changed(_test_image(), return_tensors="pt")["pixel_values"][0]
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError):
        return None, None


def _test_image() -> Image.Image:
    rows, columns = np.mgrid[:240, :320]
    return Image.fromarray(np.stack([rows, columns // 2, (rows + columns) // 3], -1).astype(np.uint8))


def _centre(processor: Any, colour: str) -> Tensor:
    pixels: Tensor = processor(Image.new("RGB", (64, 64), colour), return_tensors="pt")["pixel_values"][0]
    return pixels[:, pixels.shape[-2] // 2, pixels.shape[-1] // 2].double().cpu()
