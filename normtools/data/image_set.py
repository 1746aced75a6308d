"""Image datasets with a model's own preprocessing."""

import math
import sys
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from normtools.data.bit_depth import White, require_white
from normtools.data.image_reader import ImageReader
from normtools.data.label_masks import MaskReader, paired
from normtools.data.labels import LabelOrder
from normtools.data.model_info import head_size
from normtools.data.picture_files import find_pictures
from normtools.data.samples import BATCH_SIZE, Guess, Samples, require_positive, shard_of, shuffled
from normtools.data.transforms import NOTICEABLY_LARGER, Transform, described, guesses_in, resolve_preprocessing
from normtools.errors import DataError
from normtools.formats.locate import Source
from normtools.formats.manifest import Preprocessing

NO_LABEL, _NO_CLASS = -1, 255


def images(
    path: Source | Sequence[Source],
    model: nn.Module,
    *,
    max_samples: int | None = None,
    seed: int = 0,
    batch_size: int = BATCH_SIZE,
    shard: tuple[int, int] = (0, 1),
    input_size: int | Sequence[int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    interpolation: str | None = None,
    crop_pct: float | None = None,
    crop_mode: str | None = None,
    pixel_max: float | None = None,
    label_order: LabelOrder | None = None,
    progress: bool = False,
    lazy: bool = False,
) -> "ImageSet":
    """Open images as a Dataset of `(image, label)` pairs, preprocessed as the model expects.

    The label comes from class folders, a CSV, or `masks/` beside `images/`, and is otherwise -1.
    Unreadable images are named in a warning
    and left out; more than a tenth of them is an error. Settings that neither you nor the checkpoint has stated are
    guesses, which an operation uses only if the model's first norm confirms them.

    Args:
        path: A folder, tar shard, glob, image, CSV or text file of paths; or a list of those.
        max_samples: Take this many at random, as `seed` decides.
        shard: `(rank, ranks)`: this process's share, without padding.
        input_size: Like `mean`, `std`, `interpolation`, `crop_pct` and `crop_mode`, overrides the model's.
        pixel_max: The value of white in float and 16-bit images, such as 4095.
        label_order: How numbered class folders map to outputs: `numeric`, `from-1`, or `text` as in ImageFolder.
        lazy: Check the files while an operation reads them, instead of first. The result cannot be indexed.

    Example:
        >>> data = nt.images("photos", model, max_samples=512, input_size=32, mean=0.5, std=0.25)
    """
    require_positive("max_samples", max_samples)
    require_white(pixel_max)
    overrides = {"input_size": input_size, "mean": mean, "std": std, "interpolation": interpolation}
    settings = resolve_preprocessing(model, overrides | {"crop_pct": crop_pct, "crop_mode": crop_mode})
    transform, (pictures, problem) = Transform(model, settings), find_pictures(path)
    pictures, masks, unpaired = paired(pictures)
    wanted = min(max_samples or len(pictures), len(pictures))
    white = White(pixel_max, settings.pixel_max)
    reader = ImageReader(pictures, shuffled(len(pictures), seed), wanted, transform, white, progress)
    dataset = ImageSet(reader, settings, seed, batch_size, shard)
    if masks:
        dataset.masks = MaskReader(masks, settings, binary=head_size(model) in (1, 2))
        dataset.label_note = "Labels were read from the masks."
    elif unpaired:
        dataset.label_problem = unpaired
    else:
        files = [(picture.name, picture.classes) for picture in pictures]
        dataset.match_labels(files, model, all(picture.by_folder for picture in pictures), label_order, problem)
    # Shards must agree on which files are readable, and pixel_max is warned of if no file needs it.
    if not lazy or tuple(shard) != (0, 1) or pixel_max is not None:
        dataset.check_now()
    return dataset


class ImageSet(Samples):
    """The Dataset that `images` returns. A row is a file's position in the listing."""

    decodes_ahead = True

    def __init__(
        self, reader: ImageReader, preprocessing: Preprocessing, seed: int, batch_size: int, shard: tuple[int, int]
    ) -> None:
        super().__init__(seed, batch_size)
        self.preprocessing, self.identities = preprocessing, reader.digests
        self.masks: MaskReader | None = None
        self._reader, self._shard = reader, shard
        self._order = reader.order
        self._rows: list[int] | None = None  # In the order of the listing, once `check_now` has run.

    @property
    def notes(self) -> list[str]:
        return [f"Images were read with {described(self.preprocessing, resized=True)}.", *self._reader.notes]

    @property
    def guesses(self) -> list[Guess]:
        guesses, side = guesses_in(self.preprocessing), self._reader.usual_side
        if side * NOTICEABLY_LARGER < min((self.preprocessing.input_size or (0, 0))[1:]):
            doubt = f"most images have only {side:g} px, and enlarged ones look alike to a norm at any size"
            guesses = [guess._replace(doubt=doubt) if guess.of_size else guess for guess in guesses]
        return [*guesses, *self._reader.guesses]

    def check_now(self) -> None:
        self._reader.check_all()
        readable = self._reader.rows or []
        self._rows = shard_of(readable, self._shard)
        own = set(self._rows)
        self._order = [row for row in readable if row in own]

    def __len__(self) -> int:
        return self._reader.wanted if self._rows is None else len(self._rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[tuple[Tensor, Any]]:
        """Return several samples. DataLoader calls this with a whole batch, which lets all cores decode."""
        if self._rows is None:  # Which files are readable, and so which has each index, is not known yet.
            raise DataError(
                "lazy images can only go straight to an operation; leave out lazy=True to index or wrap them"
            )
        decoded = list(self._reader.read([self._rows[index] for index in indices], len(indices), sys.maxsize))
        finished = ((row, self._reader.transform.finish([image])[0]) for row, image in decoded)
        return [(image, self._label(row, image)) for row, image in finished]

    def batches(self, ahead_bytes: int = 0, limit: int | None = None) -> Iterable[Any]:
        return _Batches(self, ahead_bytes, min(limit or len(self), len(self)))

    def collate(self, items: list[Any]) -> Any:
        """Detection processors keep each image's proportions; those batches are padded and masked."""
        sizes = [image.shape[1:] for image, _ in items]
        if len(set(sizes)) == 1:
            return super().collate(items)
        height, width = (max(side) for side in zip(*sizes, strict=True))
        pixels = items[0][0].new_zeros(len(items), len(items[0][0]), height, width)
        mask = pixels.new_zeros(len(items), height, width, dtype=torch.long)
        for i, ((image, _), (h, w)) in enumerate(zip(items, sizes, strict=True)):
            pixels[i, :, :h, :w], mask[i, :h, :w] = image, 1
        labels = [label for _, label in items]
        if self.masks:
            labels = [F.pad(x, (0, width - x.shape[1], 0, height - x.shape[0]), value=_NO_CLASS) for x in labels]
        return {"pixel_values": pixels, "pixel_mask": mask}, super().collate(labels)

    def _label(self, row: int, image: Tensor) -> Any:
        if self.masks:
            return self.masks.read(row, image.shape[1:])
        label = self.labels[row] if self.labels else NO_LABEL
        return torch.tensor(label, device="cpu") if isinstance(label, list) else label

    def _read(self, ahead_bytes: int, samples: int) -> Generator[Any, None, None]:
        with closing(self._reader.read(self._order, samples, ahead_bytes)) as decoded:
            while found := list(islice(decoded, self.batch_size)):
                pixels = self._reader.transform.finish([image for _, image in found])
                labels = [self._label(row, image) for (row, _), image in zip(found, pixels, strict=True)]
                if isinstance(pixels, Tensor):
                    yield pixels, torch.stack([torch.as_tensor(label, device="cpu") for label in labels])
                else:
                    yield self.collate(list(zip(pixels, labels, strict=True)))


@dataclass
class _Batches:
    """An ImageSet's batches, which can be iterated repeatedly. Unreadable files may leave fewer than `len` says."""

    images: ImageSet
    ahead_bytes: int
    samples: int

    def __len__(self) -> int:
        return math.ceil(self.samples / self.images.batch_size)

    def __iter__(self) -> Generator[Any, None, None]:
        return self.images._read(self.ahead_bytes, self.samples)
