"""Pair the files in images/ with those in masks/ beside it, and read those as labels for each pixel."""

import re
from dataclasses import replace
from pathlib import PurePath

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from normtools.data.picture_files import Picture, open_image, upright
from normtools.data.transforms import resizing
from normtools.errors import DataError, brief, some
from normtools.formats.manifest import Preprocessing

_PICTURES = re.compile(r"(jpeg)?(images|imgs?)(tr|ts)?", re.IGNORECASE)
_MASKS = re.compile(r"(masks|labels|annotations|segmentations)(tr|ts)?", re.IGNORECASE)
_MASK_SUFFIX = re.compile(r"[_-](mask|label|seg|segmentation|gt)$", re.IGNORECASE)
_SHARP = 0.9  # A black and white mask may have grey edges, from JPEG or from resizing.


def paired(pictures: list[Picture]) -> tuple[list[Picture], list[Picture] | None, str | None]:
    """Return the pictures without the masks; the mask of each, if all have one; and otherwise why not."""
    folders = {folder for picture in pictures if picture.by_folder for folder in picture.classes}
    of_images, of_masks = ({folder for folder in folders if kind.fullmatch(folder)} for kind in (_PICTURES, _MASKS))
    if not (of_images and of_masks):
        return pictures, None, None
    images = [picture for picture in pictures if of_masks.isdisjoint(picture.classes)]
    masks: dict[tuple[str, ...], list[Picture]] = {}
    for picture in pictures:
        if not of_masks.isdisjoint(picture.classes):
            masks.setdefault(_key(picture, of_masks), []).append(picture)
    found = [masks.get(_key(image, of_images), []) for image in images]
    if lacking := [image.name for image, own in zip(images, found, strict=True) if len(own) != 1]:
        return images, None, f"there is not exactly one mask for {some(lacking)}; name each mask as its image"
    return images, [own[0] for own in found], None


def _key(picture: Picture, folders: set[str]) -> tuple[str, ...]:
    path = PurePath(picture.name)
    return *(part for part in path.parent.parts if part.rpartition(":")[2] not in folders), _MASK_SUFFIX.sub(
        "", path.stem
    )


class MaskReader:
    """Reads masks with the geometry of their images.

    Args:
        binary: The model has one or two outputs for each pixel, so white stands for class 1.
    """

    def __init__(self, masks: list[Picture], settings: Preprocessing, binary: bool) -> None:
        self._masks, self._binary = masks, binary
        self._crops = bool(settings.processor and settings.processor.get("do_center_crop"))
        self._resize = None if settings.processor else resizing(replace(settings, mean=(0.0,), interpolation="nearest"))

    def read(self, row: int, size: torch.Size) -> Tensor:
        """Return the classes of a mask's pixels, for its image after that has been resized to `size`."""
        picture = self._masks[row]
        if self._crops:
            raise DataError("the model's image processor crops, which masks cannot follow; give --crop-pct")
        try:
            image = upright(open_image(picture.name, picture.read()))
            values = np.asarray(image if image.mode in ("P", "L", "1", "I", "I;16") else image.convert("RGB"))
        except (OSError, ValueError, SyntaxError) as error:
            raise DataError(f"cannot read the mask {picture.name} ({brief(error)}); repair it") from None
        if (values.ndim == 3 and (values != values[..., :1]).any()) or values.max() > 255:
            raise DataError(f"{picture.name} has colours or 16 bits; save masks as class indices in 8-bit grey")
        values = (values[..., 0] if values.ndim == 3 else values).astype(np.uint8)
        indices = np.isin(values, (0, 1, 255)).all() and (values == 1).any()
        if self._binary and not indices and ((values < 32) | (values > 223)).mean() > _SHARP and values.max() > 127:
            values = (values > 127).astype(np.uint8)
        if self._resize is None:
            return F.interpolate(torch.from_numpy(values)[None, None], size, mode="nearest-exact")[0, 0]
        return torch.as_tensor(self._resize(Image.fromarray(values)), device="cpu")[0]
