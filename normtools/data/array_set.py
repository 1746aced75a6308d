"""Datasets from array files, for any kind of model."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from normtools.data.batches import LABEL_KEYS, MASK_KEYS
from normtools.data.samples import BATCH_SIZE, Samples, require_positive
from normtools.data.traits import first_layer, image_channels, preprocessing_of
from normtools.data.transforms import normalise, resolve_preprocessing
from normtools.errors import CheckpointError, DataError, brief, some, warn
from normtools.formats.locate import Source
from normtools.formats.manifest import Preprocessing
from normtools.formats.sniff import sniff
from normtools.formats.tensors import read_header
from normtools.layers.pickles import read_torch_file

ARRAY_SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth")
_INPUT_KEYS = ("x", "images", "image", "pixel_values", "inputs", "input", "data", "features", "arr_0")

Array = Tensor | np.ndarray[Any, Any]


def arrays(
    path: Source,
    model: nn.Module,
    *,
    max_samples: int | None = None,
    seed: int = 0,
    batch_size: int = BATCH_SIZE,
    shard: tuple[int, int] = (0, 1),
    mean: float | tuple[float, ...] | None = None,
    std: float | tuple[float, ...] | None = None,
) -> "ArraySet":
    """Open a `.npy`, `.npz`, `.safetensors` or `.pt` file as a Dataset, with samples on axis 0.

    Floats go to the model as they are. For an image model, uint8 pixels are normalised with its mean and
    deviation, or with `mean` and `std`, and channels-last images are transposed. In a file of several
    arrays, `y` or `labels` holds the labels, and the others are named as the model's arguments.
    The other options are those of `images`.

    Example:
        >>> data = nt.arrays("samples.npz", model)
    """
    require_positive("max_samples", max_samples)
    file = Path(path).expanduser()
    named = _read(file)
    labels = next((named.pop(key) for key in list(named) if key.lower() in (*LABEL_KEYS, "arr_1")), None)
    sizes = {key: len(array) if array.ndim else 0 for key, array in named.items()}
    sizes |= {} if labels is None else {"labels": len(labels) if labels.ndim else 0}
    if not named or not min(sizes.values()) or len(set(sizes.values())) > 1:
        found = some([f"{key}: {size}" for key, size in sizes.items()], 6) or "no arrays"
        raise DataError(
            f"{file} needs inputs with one equal, non-zero length on axis 0 but has {found}; save one split in it"
        )
    inputs = [key for key in named if key not in MASK_KEYS] or list(named)
    main = next((key for key in inputs if key.lower() in _INPUT_KEYS), inputs[0])
    dataset = ArraySet(named, main, labels, seed, batch_size)
    dataset._fit(file, model, {"mean": mean, "std": std})
    chosen = dataset.shuffled(sizes[main])[:max_samples]
    dataset.identities = {(str(file.resolve()), index) for index in chosen}
    dataset._rows = dataset.share(chosen, shard)
    if labels is None:
        dataset.label_problem = f"{file} has no labels; save them in it as y, next to x"
    return dataset


class ArraySet(Samples):
    def __init__(self, named: dict[str, Array], main: str, labels: Array | None, seed: int, batch_size: int) -> None:
        super().__init__(seed, batch_size)
        self._named, self._main, self._labels = named, main, labels
        self._rows: list[int] = []
        self._channels_last = self._add_channel = False
        self._pixels: Preprocessing | None = None

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        row = self._rows[index]
        values = {key: _tensor(array[row]) for key, array in self._named.items()}
        x = values[self._main]
        x = x.movedim(-1, 0) if self._channels_last else x[None] if self._add_channel else x
        values[self._main] = normalise(x, self._pixels) if self._pixels else x
        inputs = values if len(values) > 1 else values[self._main]
        return (inputs,) if self._labels is None else (inputs, _tensor(self._labels[row]))

    def _fit(self, file: Path, model: nn.Module, overrides: dict[str, Any]) -> None:
        """Decide how to read the main array, or refuse it."""
        x = self._named[self._main]
        first, shape = _tensor(x[:16]), tuple(x.shape)
        channels = image_channels(model) if isinstance(first_layer(model), nn.Conv2d) else None
        settings = preprocessing_of(model)
        if channels and len(shape) == 4 and shape[3] == channels:
            if shape[1] == channels and channels > 1:
                raise DataError(
                    f"{file} has shape {shape}, with {channels} channels first or last; pass the arrays from Python"
                )
            self._channels_last = shape[1] != channels
        self._add_channel = channels == 1 and len(shape) == 3 and settings is not None
        if settings and channels and not (self._channels_last or self._add_channel or shape[1:-2] == (channels,)):
            raise DataError(f"{file} has shape {shape}; the model takes images shaped (N, {channels}, height, width)")
        if self._channels_last:
            self.notes.append(f"{file.name} was read as channels-last images.")
        given = any(value is not None for value in overrides.values())
        if first.dtype == torch.uint8 and channels and len(shape) + self._add_channel == 4 and (settings or given):
            self._pixels = resolve_preprocessing(model, overrides | {"input_size": (channels, 1, 1)})
            self.notes.append(
                f"{file.name} was read as 8-bit pixels, with mean {self._pixels.mean} and std {self._pixels.std}."
            )
        elif given:
            raise DataError(f"mean and std apply to uint8 images, which {file} does not hold; leave them out")
        elif not first.is_floating_point() and not any(
            isinstance(m, (nn.Embedding, nn.EmbeddingBag)) for m in model.modules()
        ):
            remedy = (
                "give mean and std" if first.dtype == torch.uint8 and channels else "save floats, scaled as in training"
            )
            raise DataError(
                f"{file} holds {first.dtype} values, and the model does not say how to scale them; {remedy}"
            )
        elif settings and first.is_floating_point() and first.min() >= 0 and first.max() > 100:
            warn(
                f"{file} looks like pixels from 0 to 255, but floats are used as they are; "
                "save uint8 to have them normalised"
            )


def _tensor(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach()
    array = np.asarray(array)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def _read(file: Path) -> dict[str, Array]:
    try:
        with file.open("rb") as handle:
            numpy_file = handle.read(6) == b"\x93NUMPY" or file.suffix.lower() in (".npy", ".npz")
        if numpy_file:
            content: Any = np.load(file, mmap_mode="r", allow_pickle=False)
            if isinstance(content, np.lib.npyio.NpzFile):
                with content:
                    content = dict(content)
        elif sniff(file) == "safetensors":
            read_header(file)
            content = load_file(file)
        else:
            content = read_torch_file(file)
    except CheckpointError as error:
        raise DataError(str(error)) from None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(
            f"cannot read {file} ({brief(error)[:100]}); check the path, and save plain numeric arrays"
        ) from None
    if isinstance(content, (list, tuple)) and len(content) == 2 and getattr(content[1], "ndim", None) == 1:
        content = dict(zip("xy", content, strict=True))
    named = {str(key): value for key, value in content.items()} if isinstance(content, Mapping) else {"x": content}
    for key, array in named.items():
        if not (isinstance(array, Tensor) or (isinstance(array, np.ndarray) and array.dtype.kind in "fiub")):
            raise DataError(
                f"{key} in {file} is not a numeric array; save one array, an (x, y) pair or a dict of arrays"
            )
    return named
