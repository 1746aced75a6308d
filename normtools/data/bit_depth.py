"""Choose one scale that turns all of a dataset's float or 16-bit images into 8-bit ones."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
from PIL import Image

from normtools.errors import ArgumentError, DataError

_OVERSHOOT = 2  # Resampling and gains push some floats past the white that they were meant for.
_RINGING = 0.05  # So far may values lie outside the scale, as a share of it.
AS_ARRAYS = "save the samples as .npy files, scaled as in training"


class White(NamedTuple):
    """The value of white that the user has `given` for this data, and one that was `saved` with the model."""

    given: float | None
    saved: float | None


class ValueRange(NamedTuple):
    """The lowest and highest finite values in a float or 16-bit image."""

    floats: bool
    low: float
    high: float


class Scale(NamedTuple):
    """The value of white in float images, and in those of more than 8 bits."""

    floats: float = 1.0
    integers: float = 65535.0

    def white(self, values: ValueRange) -> float:
        return self.floats if values.floats else self.integers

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


def choose_scale(ranges: Sequence[ValueRange], white: White) -> Scale:
    """Return the scale for images with these ranges. Unless the user gave it, it is a guess."""
    if known := white.given or white.saved:
        scale = Scale(float(known), float(known))
    else:
        high = max((each.high for each in ranges if each.floats), default=0)
        scale = Scale(next((usual for usual in (1.0, 255.0) if high <= _OVERSHOOT * usual), 65535.0))
    if low := next((each.low for each in ranges if each.low < -_RINGING * scale.white(each)), None):
        raise DataError(f"the images have negative values such as {low:g}, which would become black; {AS_ARRAYS}")
    return scale


def misfits(ranges: Sequence[ValueRange], scale: Scale) -> list[str]:
    """Return a warning if the value of white that the user gave does not suit the images."""
    if not ranges:
        return [f"pixel_max applies to float and 16-bit greyscale images, and there are none; {AS_ARRAYS}"]
    high = max(each.high for each in ranges)
    clipped = high > (1 + _RINGING) * scale.floats
    return [f"the images reach {high:g}, and all above {scale.floats:g} becomes white"] if clipped else []


def loses_low_bits(image: Image.Image) -> bool:
    """Return True for 16-bit colour, of which Pillow keeps the upper 8 bits. Call it before `image.load()`."""
    return not is_deep(image) and any(";16" in str(tile[3]) for tile in getattr(image, "tile", ()))
