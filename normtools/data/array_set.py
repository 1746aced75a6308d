"""Datasets from array files, for any kind of model."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from normtools.data.array_files import Array, SampleFiles, read_arrays
from normtools.data.bit_depth import require_white
from normtools.data.labels import LabelOrder
from normtools.data.model_info import first_layer, image_channels, preprocessing_of
from normtools.data.samples import BATCH_SIZE, Guess, Samples, require_positive, shard_of, shuffled
from normtools.data.signature import LABEL_KEYS, MASK_KEYS
from normtools.data.transforms import NOTICEABLY_LARGER, described, guesses_in, normalise, resolve_preprocessing
from normtools.errors import DataError, some
from normtools.formats.listing import LABEL_NAMES
from normtools.formats.locate import Source
from normtools.formats.manifest import Preprocessing
from normtools.layers.walk import is_transformers, unwrap

_INPUT_KEYS = ("x", "images", "image", "pixel_values", "inputs", "input", "data", "features", "arr_0")
_RAW_FLOATS = 100  # Floats that are never negative and reach beyond this may be pixels, whatever the model declares.
_GIVE_WHITE = "for pixels, give the value of white, as in --pixel-max 1 or 255, with any --mean and --std of training"
_AS_THEY_ARE = "With --pixel-max 1 --mean 0 --std 1, floats stay as they are"


def arrays(
    path: Source,
    model: nn.Module,
    *,
    max_samples: int | None = None,
    seed: int = 0,
    batch_size: int = BATCH_SIZE,
    shard: tuple[int, int] = (0, 1),
    input_size: int | Sequence[int] | None = None,
    mean: float | tuple[float, ...] | None = None,
    std: float | tuple[float, ...] | None = None,
    pixel_max: float | None = None,
    label_order: LabelOrder | None = None,
) -> "ArraySet":
    """Open a `.npy`, `.npz`, `.safetensors` or `.pt` file as a Dataset, with samples on axis 0.

    `path` may also be a folder with one `.npy` file for each sample, in class folders if there are labels.

    Floats go to the model as they are. For an image model, uint8 pixels are normalised with its mean and
    deviation, or with `mean` and `std`, and channels-last images are transposed. In a file of several
    arrays, `y` or `labels` holds the labels, and the others are named as the model's arguments.
    With `pixel_max`, pixels of any type are divided by it and then normalised. Floats that look like raw pixels
    need it, unless the model's first norm confirms that they are ready as they are.
    Arrays are never resized: `input_size` says that theirs is meant, where the model states another.
    The other options are those of `images`.

    Example:
        >>> data = nt.arrays("samples.npz", model)
    """
    require_positive("max_samples", max_samples)
    require_white(pixel_max)
    file = Path(path).expanduser()
    named = read_arrays(file)
    labels = _take_labels(named, model, file)
    length = _length(named, labels, file)
    inputs = [key for key in named if key not in MASK_KEYS] or list(named)
    main = next((key for key in inputs if key.lower() in _INPUT_KEYS), inputs[0])
    dataset = ArraySet(named, main, labels, seed, batch_size)
    dataset._fit(file, model, {"mean": mean, "std": std}, pixel_max)
    dataset._check_size(file, model, input_size)
    chosen = shuffled(length, seed)[:max_samples]
    dataset.identities = {(str(file.resolve()), index) for index in chosen}
    dataset._rows = shard_of(chosen, shard)
    if isinstance(rows := named[main], SampleFiles):
        dataset._from_folder(rows, model, chosen, label_order)
    elif labels is None:
        dataset.label_problem = f"{file} has no labels; save them in it as y, next to x"
    return dataset


def _length(named: dict[str, Array], labels: Array | None, file: Path) -> int:
    every = named if labels is None else named | {"labels": labels}
    sizes = {key: len(array) if array.ndim else 0 for key, array in every.items()}
    if not named or not min(sizes.values()) or len(set(sizes.values())) > 1:
        found = some([f"{key}: {size}" for key, size in sizes.items()], 6) or "no arrays"
        raise DataError(
            f"{file} needs inputs with one equal, non-zero length on axis 0 but has {found}; save one split in it"
        )
    return min(sizes.values())


def _take_labels(named: dict[str, Array], model: nn.Module, file: Path) -> Array | None:
    """Remove the labels from `named`, and return them. An argument of `forward` needs an exact label name."""
    arguments = inspect.signature(unwrap(model).forward).parameters
    plain = [key for key in named if key.lower() in (*LABEL_KEYS, "arr_1")]
    similar = [key for key in named if LABEL_NAMES.fullmatch(key.lower()) and key not in arguments]
    if len(similar) > 1 and not plain:
        raise DataError(f"{file} has several arrays of labels ({some(similar)}); save one split in it")
    return named.pop((plain or similar)[0]) if plain or similar else None


class ArraySet(Samples):
    def __init__(self, named: dict[str, Array], main: str, labels: Array | None, seed: int, batch_size: int) -> None:
        super().__init__(seed, batch_size)
        self._named, self._main, self._labels = named, main, labels
        self._rows: list[int] = []
        self._channels_last = self._add_channel = False
        self._pixels: Preprocessing | None = None
        self._white = 255.0

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        row = self._rows[index]
        values = {key: _tensor(array[row]) for key, array in self._named.items()}
        x = values[self._main]
        x = x.movedim(-1, 0) if self._channels_last else x[None] if self._add_channel else x
        values[self._main] = normalise(x, self._pixels, self._white) if self._pixels else x
        inputs = values if len(values) > 1 else values[self._main]
        labels = self._labels if self.labels is None else self.labels
        return (inputs,) if labels is None else (inputs, _tensor(labels[row]))

    def _from_folder(self, rows: SampleFiles, model: nn.Module, chosen: list[int], order: LabelOrder | None) -> None:
        files = [(str(file), classes) for file, classes in zip(rows.files, rows.classes, strict=True)]
        self.match_labels(files, model, True, order)
        self.identities = {str(rows.files[index].resolve()) for index in chosen}
        if not rows.alike and self.batch_size > 1:
            self.batch_size = 1
            self._notes.append("The samples differ in shape, so they were read one at a time.")

    def _fit(self, file: Path, model: nn.Module, overrides: dict[str, Any], pixel_max: float | None) -> None:
        """Decide how to read the main array, or refuse it."""
        x, settings = self._named[self._main], preprocessing_of(model)
        first = torch.cat([_tensor(x[row]).flatten() for row in range(min(len(x), 16))])
        channels, rank = _image_layout(model)
        given = any(value is not None for value in (*overrides.values(), pixel_max))
        if channels:
            self._fit_layout(file, channels, rank, declared=settings is not None and rank == 4, pixels=given)
        images = bool(channels) and x.ndim + self._add_channel == rank
        low, high = float(first.double().min()), float(first.double().max())
        if pixel_max is None and images and first.dtype != torch.uint8 and low >= 0 and settings and settings.pixel_max:
            pixel_max = settings.pixel_max
            changes_them = pixel_max != 1 or not _is_identity(settings)
            self._guesses += [Guess(f"--pixel-max {pixel_max:g}", _GIVE_WHITE)] if changes_them else []
        if images and (first.dtype == torch.uint8 or pixel_max is not None) and (settings or given):
            self._pixels = resolve_preprocessing(model, overrides | {"input_size": (channels, 1, 1)}, image_files=False)
            self._white = float(pixel_max or 255)
            self._note_pixels(file, low, high, self._pixels)
        elif given:
            raise DataError(f"mean and std apply to pixels, and {file} holds no uint8 images; {_GIVE_WHITE}")
        elif not first.is_floating_point():
            _require_embedding(model, file, first.dtype, images=bool(channels))
        elif images:
            self._notes.append(f"{file.name} was not normalised: its floats went to the model as they are.")
            suspect = high > _RAW_FLOATS or _normalises(model, settings)
            if low >= 0 and (suspect or not (settings and settings.std)):
                what = f"that the floats from {low:.3g} to {high:.3g} in {file.name} are normalised already"
                self._guesses.append(Guess(what, f"{_GIVE_WHITE}. {_AS_THEY_ARE}", is_users_word=not suspect))

    def _check_size(self, file: Path, model: nn.Module, given: int | Sequence[int] | None) -> None:
        """Refuse a size that the array does not have, and doubt pixels of another size than the model states."""
        shape = tuple(self._named[self._main].shape)
        size = shape[-3:-1] if self._channels_last else shape[-2:]
        listed, settings = ",".join(map(str, size)), preprocessing_of(model)
        if given is not None and not np.array_equal(np.resize(np.atleast_1d(given)[-2:], 2), size):
            raise DataError(f"{file} has a size of {listed}, and arrays are not resized; resize it, or give that size")
        stated = settings.input_size if settings and "input_size" not in settings.assumed else None
        if self._pixels and stated and given is None:
            own, usual = min(size), min(stated[1:])
            if max(own, usual) > NOTICEABLY_LARGER * min(own, usual):
                remedy = f"resize them, or give --input-size {listed} (input_size= in Python) if that size is meant"
                what = f"that the pixels in {file.name} are meant at {listed}"
                self._guesses.append(Guess(what, remedy, doubt=f"the model states {stated[1]},{stated[2]}"))

    def _note_pixels(self, file: Path, low: float, high: float, settings: Preprocessing) -> None:
        if (low < 0 or high > 1.05 * self._white) and (self._white != 1 or not _is_identity(settings)):
            self.caution(f"{file} has values from {low:g} to {high:g}, not 0 to {self._white:g}; check pixel_max")
        self._notes.append(f"{file.name} was read as pixels up to {self._white:g}, with {described(settings, False)}.")
        self._guesses += guesses_in(settings)

    def _fit_layout(self, file: Path, channels: int, rank: int, declared: bool, pixels: bool) -> None:
        """Decide where the channels are, for a model that starts with a convolution.

        Other shapes are refused only if the model `declared` that it takes images, since it may reshape its input.
        """
        x = self._named[self._main]
        shape = tuple(x.shape)
        if len(shape) == rank and shape[-1] == channels:
            if shape[1] == channels and channels > 1:
                raise DataError(
                    f"{file} has shape {shape}, with {channels} channels first or last; pass the arrays from Python"
                )
            self._channels_last = shape[1] != channels
        self._add_channel = (
            channels == 1 and len(shape) == rank - 1 and (declared or pixels or isinstance(x, SampleFiles))
        )
        if declared and not (self._channels_last or self._add_channel or shape[1:-2] == (channels,)):
            raise DataError(f"{file} has shape {shape}; the model takes images shaped (N, {channels}, height, width)")
        if self._channels_last:
            self._notes.append(f"{file.name} was read as channels-last images.")


def _normalises(model: nn.Module, settings: Preprocessing | None) -> bool:
    """Return whether the model declares that its images are more than scaled to 0–1."""
    return is_transformers(model) or (settings is not None and not _is_identity(settings))


def _is_identity(settings: Preprocessing) -> bool:
    return not any(settings.mean or ()) and set(settings.std or ()) <= {1}


def _image_layout(model: nn.Module) -> tuple[int | None, int]:
    """The channels of the images or volumes that it takes, if it takes any, and the rank of a batch of them."""
    layer = first_layer(model)
    if isinstance(layer, nn.Conv3d):
        return layer.in_channels, 5
    return image_channels(model) if isinstance(layer, nn.Conv2d) else None, 4


def _require_embedding(model: nn.Module, file: Path, dtype: torch.dtype, images: bool) -> None:
    """Raise DataError for integer inputs unless the model has an embedding, which alone takes them unscaled."""
    if any(isinstance(module, (nn.Embedding, nn.EmbeddingBag)) for module in model.modules()):
        return
    remedy = "save floats, scaled as in training"
    if images:
        remedy = "give mean and std" if dtype == torch.uint8 else f"give pixel_max, or {remedy}"
    raise DataError(f"{file} holds {dtype} values, and the model does not say how to scale them; {remedy}")


def _tensor(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach()
    array = np.asarray(array)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
