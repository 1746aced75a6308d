"""Image datasets with a model's own preprocessing."""

import hashlib
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from normtools.data.depth import Extent, Scale, choose_scale, extent, loses_low_bits, require_white
from normtools.data.picture_files import Picture, decode, find_pictures, open_image
from normtools.data.progress import progress_bar
from normtools.data.samples import BATCH_SIZE, Samples, require_positive
from normtools.data.transforms import Transform, resolve_preprocessing
from normtools.errors import DataError, count, some
from normtools.formats.locate import Source
from normtools.formats.manifest import Preprocessing

NO_LABEL = -1
_MOST_CORRUPT = 0.1
Result = TypeVar("Result")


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

    Example:
        >>> data = nt.images("photos", model, max_samples=512, input_size=32, mean=0.5, std=0.25)
    """
    require_positive("max_samples", max_samples)
    require_white(pixel_max)
    overrides = {"input_size": input_size, "mean": mean, "std": std, "interpolation": interpolation}
    settings = resolve_preprocessing(model, overrides | {"crop_pct": crop_pct, "crop_mode": crop_mode})
    dataset = ImageSet(Transform(model, settings), settings, seed, batch_size)
    pictures, problem = find_pictures(path)
    by_folder = all(picture.by_folder for picture in pictures)
    labels = dataset.label([(picture.name, picture.classes) for picture in pictures], model, by_folder, problem)
    chosen = dataset._readable(pictures, max_samples, progress)
    dataset._settle_depth({pictures[i].name: checked for i, checked in chosen.items()}, pixel_max)
    dataset._items = [(pictures[i], labels[i] if labels else NO_LABEL) for i in dataset.share(list(chosen), shard)]
    return dataset


class _Checked(NamedTuple):
    """`dark_colour`: 16-bit colour that uses few of the bits that Pillow keeps."""

    digest: bytes
    extent: Extent | None
    several_pages: bool
    dark_colour: bool


class ImageSet(Samples):
    def __init__(self, transform: Transform, preprocessing: Preprocessing, seed: int, batch_size: int) -> None:
        super().__init__(seed, batch_size)
        self._transform, self.preprocessing = transform, preprocessing
        self._items: list[tuple[Picture, int]] = []
        self._scale = Scale()

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[tuple[Tensor, int]]:
        """DataLoader calls this with a whole batch, which lets all cores decode."""

        def load(picture: Picture) -> Any:
            try:
                return self._transform.resize(decode(picture, self._transform.mode, self._scale))
            except (OSError, ValueError) as error:
                raise DataError(f"cannot decode {picture.name} ({error}); remove it and try again") from None

        items = [self._items[index] for index in indices]
        resized = _in_threads(load, [picture for picture, _ in items])
        return [(self._transform.finish(image), label) for image, (_, label) in zip(resized, items, strict=True)]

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

    def _settle_depth(self, checked: dict[str, _Checked], pixel_max: float | None) -> None:
        self._scale, problems = choose_scale([each.extent for each in checked.values() if each.extent], pixel_max)
        if paged := sorted(name for name, each in checked.items() if each.several_pages):
            problems.append(
                f"only the first page of {some(paged)} is read; split the pages into files, or save volumes as .npy"
            )
        if all(each.dark_colour for each in checked.values()):
            problems.append(
                "the 16-bit colour images are dark, as 12-bit values are, and only their upper 8 bits are read; "
                "save them as .npy files, and give --pixel-max (pixel_max= in Python)"
            )
        for problem in problems:
            self.caution(problem)

    def _readable(self, pictures: list[Picture], limit: int | None, progress: bool) -> dict[int, _Checked]:
        """Check a random sample now, so that a bad file cannot stop long work later."""
        queue, wanted = self.shuffled(len(pictures)), min(limit or len(pictures), len(pictures))
        good: dict[int, _Checked] = {}
        bad: list[str] = []
        with progress_bar(progress, "Checking images", wanted) as bar:
            while len(good) < wanted and (done := len(good) + len(bad)) < len(queue):
                chunk = queue[done : done + min(wanted - len(good), 256)]
                for index, checked in zip(chunk, _in_threads(_check, [pictures[i] for i in chunk]), strict=True):
                    if checked is None:
                        bad.append(pictures[index].name)
                    else:
                        good[index] = checked
                        self.identities.add(checked.digest)
                        bar.update()
        bad.sort()
        if not good or len(bad) > max(2, _MOST_CORRUPT * (len(good) + len(bad))):
            raise DataError(
                f"{len(bad)} of {len(good) + len(bad)} images are unreadable ({some(bad)}); repair or remove them"
            )
        if bad:
            self.caution(f"skipped {count(len(bad), 'unreadable image')}: {some(bad, 20)}")
        return good


def _check(picture: Picture) -> _Checked | None:
    try:
        raw = picture.read()
        image = open_image(picture.name, raw)
        truncated, pages = loses_low_bits(image), image.format == "TIFF" and getattr(image, "is_animated", False)
        image.draft(None, (1, 1))  # A JPEG at an eighth of its size shows the same faults, sooner.
        image.load()
    except DataError:
        raise
    except Exception:  # Pillow's decoders raise many types.
        return None
    dark = truncated and int(np.asarray(image.convert("RGB")).max()) < 64
    return _Checked(hashlib.blake2b(raw, digest_size=12).digest(), extent(image), pages, dark)


def _in_threads(function: Callable[[Picture], Result], pictures: list[Picture]) -> list[Result]:
    workers = 1 if torch.utils.data.get_worker_info() else min(os.cpu_count() or 1, 16)
    with warnings.catch_warnings(), ThreadPoolExecutor(workers) as pool:
        warnings.filterwarnings("ignore", module="PIL")  # Large images and odd EXIF: both handled here.
        return list(pool.map(function, pictures))
