"""What the files of an image dataset turn out to be, and what the user must be told of that."""

import hashlib
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from normtools.data.depth import Extent, Scale, choose_scale, extent, loses_low_bits
from normtools.data.picture_files import Picture, open_image
from normtools.errors import DataError, count, some

MOST_NAMED = 20
_MOST_CORRUPT = 0.1
_ALWAYS_SKIPPED = 2
_SURE = 5  # Standard errors.


class Checked(NamedTuple):
    """A readable image. `dark_colour`: 16-bit colour that uses few of the bits that Pillow keeps."""

    name: str
    digest: bytes
    extent: Extent | None
    several_pages: bool
    dark_colour: bool


def check(picture: Picture, *, quickly: bool) -> tuple[Checked, Image.Image] | None:
    """None if it is unreadable. `quickly` gives a JPEG at an eighth of its size, which shows the same faults."""
    try:
        raw = picture.read()
        image = open_image(picture.name, raw)
        truncated, pages = loses_low_bits(image), image.format == "TIFF" and getattr(image, "is_animated", False)
        if quickly:
            image.draft(None, (1, 1))
        image.load()
    except (DataError, MemoryError):
        raise
    except Exception:  # Pillow's decoders raise many types.
        return None
    dark = truncated and int(np.asarray(image.convert("RGB")).max()) < 64
    return Checked(picture.name, hashlib.blake2b(raw, digest_size=12).digest(), extent(image), pages, dark), image


@dataclass
class Survey:
    """The files that have been met, by their place in the listing."""

    good: dict[int, Checked] = field(default_factory=dict)
    bad: dict[int, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.good) + len(self.bad)

    def update(self, other: "Survey") -> None:
        self.good |= other.good
        self.bad |= other.bad

    def require_readable(self, *, so_far: bool = False) -> None:
        """`so_far`: files come in random order and more will follow, so only a share beyond chance is too many."""
        allowed = max(_ALWAYS_SKIPPED, _MOST_CORRUPT * len(self)) if self.good or so_far else 0
        if so_far:
            allowed += _SURE * math.sqrt(len(self) * _MOST_CORRUPT * (1 - _MOST_CORRUPT))
        if len(self.bad) > allowed:
            seen, names = "the first " if so_far else "", some(sorted(self.bad.values()))
            raise DataError(
                f"{len(self.bad)} of {seen}{len(self)} images are unreadable ({names}); repair or remove them"
            )

    def skipped(self) -> list[str]:
        names = sorted(self.bad.values())
        return [f"skipped {count(len(names), 'unreadable image')}: {some(names, MOST_NAMED)}"] if names else []

    def depth(self, pixel_max: float | None) -> tuple[Scale, list[str]]:
        """The scale for deep images, and the ways in which images may be misread."""
        checked = self.good.values()
        scale, problems = choose_scale([each.extent for each in checked if each.extent], pixel_max)
        if paged := sorted({each.name for each in checked if each.several_pages}):
            problems.append(
                f"only the first page of {some(paged)} is read; split the pages into files, or save volumes as .npy"
            )
        if all(each.dark_colour for each in checked):
            problems.append(
                "the 16-bit colour images are dark, as 12-bit values are, and only their upper 8 bits are read; "
                "save them as .npy files, and give --pixel-max (pixel_max= in Python)"
            )
        return scale, problems if checked else []
