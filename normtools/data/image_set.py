"""Image datasets with a model's own preprocessing."""

import sys
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from normtools.data.decoding import Decoder
from normtools.data.depth import require_white
from normtools.data.picture_files import find_pictures
from normtools.data.samples import BATCH_SIZE, Samples, require_positive
from normtools.data.survey import MOST_NAMED, Survey
from normtools.data.transforms import Transform, resolve_preprocessing
from normtools.errors import DataError, capitalised, warn
from normtools.formats.locate import Source
from normtools.formats.manifest import Preprocessing

NO_LABEL = -1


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
    progress: bool = False,
    lazy: bool = False,
) -> "ImageSet":
    """Open images as a Dataset of `(image, label)` pairs, preprocessed as the model expects.

    The label is -1 where neither folders nor a CSV give one. Unreadable images are named in a warning
    and left out; more than a tenth of them is an error.

    Args:
        path: A folder, tar shard, glob, image, CSV or text file of paths; or a list of those.
        max_samples: Take this many at random, as `seed` decides.
        shard: `(rank, ranks)`: this process's share, without padding.
        input_size: Like `mean`, `std`, `interpolation`, `crop_pct` and `crop_mode`, overrides the model's.
        pixel_max: The value of white in float and 16-bit images, such as 4095.
        lazy: Open no file yet. Give the result straight to an operation, which checks each file as it meets it.

    Example:
        >>> data = nt.images("photos", model, max_samples=512, input_size=32, mean=0.5, std=0.25)
    """
    require_positive("max_samples", max_samples)
    require_white(pixel_max)
    overrides = {"input_size": input_size, "mean": mean, "std": std, "interpolation": interpolation}
    settings = resolve_preprocessing(model, overrides | {"crop_pct": crop_pct, "crop_mode": crop_mode})
    dataset = ImageSet(settings, seed, batch_size)
    transform, (pictures, problem) = Transform(model, settings), find_pictures(path)
    by_folder = all(picture.by_folder for picture in pictures)
    labels = dataset.label([(picture.name, picture.classes) for picture in pictures], model, by_folder, problem)
    queue, wanted = dataset.shuffled(len(pictures)), min(max_samples or len(pictures), len(pictures))
    dataset._open(Decoder(pictures, queue, wanted, transform, pixel_max, lazy, progress), labels, shard)
    return dataset


class ImageSet(Samples):
    """A row is a file's place in the listing."""

    decodes_ahead = True

    def __init__(self, preprocessing: Preprocessing, seed: int, batch_size: int) -> None:
        super().__init__(seed, batch_size)
        self.preprocessing = preprocessing
        self._rows: list[int] = []
        self._spares: list[int] = []  # To stand in for rows that turn out unreadable.
        self._conclusions: list[str] = []

    def _open(self, decoder: Decoder, labels: list[int] | None, shard: tuple[int, int]) -> None:
        self._decoder, self._labels, self._shard = decoder, labels, shard
        if decoder.lazy:
            self.survey = decoder.survey
            self._rows = self.share(decoder.queue[: decoder.wanted], shard)
            self._spares = decoder.queue[decoder.wanted :][shard[0] :: shard[1]]
        else:
            self._check_all()

    def check_now(self) -> None:
        if self._decoder.lazy:
            self._decoder.lazy, self._decoder.survey, self.survey, self._spares = False, Survey(), None, []
            self._check_all()

    def _check_all(self) -> None:
        self._decoder.check_all()
        self.conclude()
        self._rows = self.share(list(self._decoder.survey.good), self._shard)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[tuple[Tensor, int]]:
        """DataLoader calls this with a whole batch, which lets all cores decode."""
        if self._decoder.lazy:  # Nothing would judge the files, and a worker's findings would be lost.
            raise DataError(
                "lazy images can only go straight to an operation; leave out lazy=True to index or wrap them"
            )
        decoded = list(self._decoder.resized([self._rows[index] for index in indices], sys.maxsize))
        return [(self._decoder.transform.finish([image])[0], self._label(row)) for row, image in decoded]

    def batches(self, ahead: int = 0, limit: int | None = None) -> Iterable[Any]:
        return _Reading(self, ahead, min(limit or len(self), len(self)))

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
        return {"pixel_values": pixels, "pixel_mask": mask}, torch.tensor([label for _, label in items])

    def conclude(self, others: Iterable[Survey] = ()) -> None:
        survey, earlier = self._decoder.survey, self._conclusions
        for other in others if self._shard[1] > 1 else ():  # Otherwise the ranks need not have one listing.
            survey.update(other)
        survey.require_readable()
        self.identities = {each.digest for each in survey.good.values()}
        skipped, problems = survey.skipped(), survey.depth(self._decoder.pixel_max)[1]
        self._conclusions = [f"{capitalised(text)}." for text in (*skipped, *problems)]
        self.notes[:] = [*(note for note in self.notes if note not in earlier), *self._conclusions]
        named_when_met = self._decoder.lazy and len(survey.bad) <= MOST_NAMED
        for text in problems if named_when_met else (*skipped, *problems):
            if f"{capitalised(text)}." not in earlier:
                warn(text)

    def _label(self, row: int) -> int:
        return self._labels[row] if self._labels else NO_LABEL

    def _read(self, ahead: int, wanted: int) -> Generator[Any, None, None]:
        queue = [*(self._rows[index] for index in self.shuffled(len(self))), *self._spares]
        found, whole = list[tuple[int, Any]](), wanted == len(self)
        while rows := queue[:wanted]:
            del queue[:wanted]
            with closing(self._decoder.resized(rows, ahead)) as decoded:
                for row, image in decoded:
                    if image is not None:
                        found.append((row, image))
                        wanted -= 1
                    if len(found) == self.batch_size:
                        yield self._batch(found)
                        found = []
        if self._decoder.lazy and whole and self._shard[1] == 1:  # Otherwise the operation concludes as it ends.
            self.conclude()
        if found:
            yield self._batch(found)

    def _batch(self, found: list[tuple[int, Any]]) -> Any:
        pixels = self._decoder.transform.finish([image for _, image in found])
        labels = [self._label(row) for row, _ in found]
        if isinstance(pixels, Tensor):
            return pixels, torch.tensor(labels, device="cpu")
        return self.collate(list(zip(pixels, labels, strict=True)))


@dataclass
class _Reading:
    """Batches that can be read again and again. Unreadable files may make them fewer than their length says."""

    images: ImageSet
    ahead: int
    samples: int

    def __len__(self) -> int:
        return -(-self.samples // self.images.batch_size)

    def __iter__(self) -> Generator[Any, None, None]:
        return self.images._read(self.ahead, self.samples)
