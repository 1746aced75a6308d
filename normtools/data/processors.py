"""Express our preprocessing settings as a transformers image processor."""

import json
import math
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from normtools.data.traits import image_processor
from normtools.data.transforms import Transform
from normtools.formats.manifest import Preprocessing

_USUAL_CROP = 0.875


def processor_config(model: nn.Module, settings: Preprocessing) -> dict[str, Any] | None:
    """The config whose output comes closest to that of `settings`.

    The model's own class is kept if it can give the right size, since it may also post-process. Each class
    spells sizes in its own way, so several spellings are tried on a test image.
    """
    import transformers

    if settings.input_size is None or settings.input_size[0] != 3 or not (settings.mean and settings.std):
        return None
    transform = Transform(model, Preprocessing(**vars(settings) | {"processor": None}))
    rows, columns = np.mgrid[:240, :320]
    image = Image.fromarray(np.stack([rows, columns // 2, (rows + columns) // 3], -1).astype(np.uint8))
    expected = transform.finish(transform.resize(image))
    own = image_processor(model)
    for base in ([own] if own else []) + [transformers.BitImageProcessor()]:
        gaps = []
        for fields in _spellings(settings, hasattr(base, "crop_pct")):
            try:
                processor = type(base).from_dict(base.to_dict() | fields)
                pixels = processor(image, return_tensors="pt")["pixel_values"][0]
            except (ValueError, TypeError, KeyError, AttributeError):
                continue
            if pixels.shape == expected.shape:
                gaps.append((float((pixels - expected).abs().mean()), processor.to_json_string()))
        if gaps:
            config: dict[str, Any] = json.loads(min(gaps, key=lambda gap: gap[0])[1])
            return config
    return None


def _spellings(settings: Preprocessing, has_crop_pct: bool) -> list[dict[str, Any]]:
    _, height, width = settings.input_size or ()
    share = settings.crop_pct or _USUAL_CROP
    exact = {"height": height, "width": width}
    larger = {name: math.floor(side / share) for name, side in exact.items()}
    common = {
        "do_resize": True,
        "do_normalize": True,
        "image_mean": list(settings.mean or ()),
        "image_std": list(settings.std or ()),
        "resample": int(Image.Resampling[(settings.interpolation or "bicubic").strip(" .").upper()]),
    }
    cropped = [
        {"size": size, "do_center_crop": True, "crop_size": exact}
        for size in ({"shortest_edge": max(larger.values())}, larger)
    ]
    by_share = [{"size": {"shortest_edge": height}, "crop_pct": share}] if has_crop_pct else []
    return [common | fields for fields in (*by_share, *cropped, {"size": exact, "do_center_crop": False})]
