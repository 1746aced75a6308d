"""Choose one scale that turns all of a dataset's float or 16-bit images into 8-bit ones."""

import math
import statistics
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
from PIL import Image

from normtools.errors import ArgumentError

_OVERSHOOT = 2  # Resampling and gains push some floats past the white that they were meant for.
_REMEDY = "give the value of white as --pixel-max (pixel_max= in Python)"
_AS_ARRAYS = "save the samples as .npy files, scaled as in training"


class ValueRange(NamedTuple):
    """The lowest and highest finite values in a float or 16-bit image."""

    floats: bool
    low: float
    high: float


class Scale(NamedTuple):
    """The value of white in float images, and in those of more than 8 bits."""

    floats: float = 1.0
    integers: float = 65535.0

    def to_8_bits(self, image: Image.Image) -> Image.Image:
        white = self.floats if image.mode == "F" else self.integers
        values = np.nan_to_num(np.asarray(image, dtype=np.float64), posinf=white, neginf=0).clip(0, white)
        return Image.fromarray((values * (255 / white)).round().astype(np.uint8))


def is_deep(image: Image.Image) -> bool:
    """Return True for a greyscale image with more than 8 bits."""
    return image.mode.startswith("I") or image.mode == "F"


def value_range(image: Image.Image) -> ValueRange | None:
    if not is_deep(image):
        return None
    values = np.asarray(image)
    values = values[np.isfinite(values)]
    return ValueRange(image.mode == "F", float(values.min(initial=0)), float(values.max(initial=0)))


def require_white(pixel_max: object) -> None:
    if pixel_max is not None and not (isinstance(pixel_max, Real) and 0 < float(pixel_max) < math.inf):
        raise ArgumentError(f"pixel_max is {pixel_max!r}; give the value of white, such as 4095 for 12 bits")


def choose_scale(ranges: Sequence[ValueRange], pixel_max: float | None) -> tuple[Scale, list[str]]:
    """Return the scale for images with these ranges, and warnings about values that do not suit it."""
    floats, integers = ([e.high for e in ranges if e.floats is kind] for kind in (True, False))
    if pixel_max is None:
        scale = Scale(next((white for white in (1.0, 255.0) if max(floats, default=0) <= _OVERSHOOT * white), 65535.0))
    else:
        scale = Scale(float(pixel_max), float(pixel_max))
    guessed = pixel_max is None
    problems = [*_misfit("float", floats, scale.floats, guessed), *_misfit("16-bit", integers, scale.integers, guessed)]
    if (low := min((e.low for e in ranges), default=0)) < 0:
        problems.append(f"the images have negative values, down to {low:g}, which become black; {_AS_ARRAYS}")
    if pixel_max is not None and not ranges:
        problems.append(f"pixel_max applies to float and 16-bit greyscale images, and there are none; {_AS_ARRAYS}")
    return scale, problems


def _misfit(kind: str, highs: list[float], white: float, guessed: bool) -> list[str]:
    """Return a warning if images with these highest values are clipped, or dark on a scale that was guessed."""
    if not highs:
        return []
    high, typical = max(highs), statistics.median(highs)
    if high > 1.05 * white:
        return [f"the {kind} images reach {high:g}, and all above {white:g} becomes white; {_REMEDY}"]
    if not (guessed and high > 0 and (high < white / 4 or typical < white / 16)):
        return []
    high = high if high < white / 4 else typical  # A few bright pixels must not hide it.
    bits = f", as {int(high).bit_length()}-bit values do" if kind == "16-bit" else ""
    return [f"most {kind} images reach only {high:g}{bits}, and are dark on a scale to {white:g}; {_REMEDY}"]


def loses_low_bits(image: Image.Image) -> bool:
    """Return True for 16-bit colour, of which Pillow keeps the upper 8 bits. Call it before `image.load()`."""
    return not is_deep(image) and any(";16" in str(tile[3]) for tile in getattr(image, "tile", ()))
