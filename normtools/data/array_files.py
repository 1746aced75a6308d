"""Read arrays from one file, or from a folder with one .npy file for each sample."""

import itertools
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file
from torch import Tensor

from normtools.data.file_tensors import read_tensor
from normtools.data.picture_files import class_folders, files_in
from normtools.errors import CheckpointError, DataError, brief
from normtools.formats.listing import is_image_name
from normtools.formats.safetensors_file import read_header
from normtools.formats.sniff import sniff
from normtools.formats.torch_archive import open_archive
from normtools.formats.torch_tensors import tensor_in
from normtools.formats.unpickling import as_mapping

_SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth")
_UNREADABLE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)


class SampleFiles:
    """A folder of .npy files, indexed as one array. `shape` uses the first file's; `alike` says if all match."""

    def __init__(self, folder: Path) -> None:
        try:
            self.files = [file for file in files_in(folder) if file.suffix.lower() == ".npy"]
        except OSError as error:
            raise _unreadable(folder, error) from None
        if not self.files:
            raise DataError(f"found no .npy files in {folder}; save one for each sample, or give one array file")
        self.classes = [class_folders(file.relative_to(folder).parts) for file in self.files]
        layouts = [(array.shape, array.dtype) for array in map(_mapped, self.files)]
        shape, dtype = layouts[0]
        for file, (other, other_dtype) in zip(self.files, layouts, strict=True):
            if len(other) != len(shape) or other_dtype.kind != dtype.kind or dtype.kind not in "fiub":
                raise DataError(
                    f"{file} holds {other_dtype} of shape {other}, and {self.files[0]} {dtype} of shape {shape}; "
                    "keep only numeric samples of one kind in the folder"
                )
        self.shape, self.ndim = (len(self), *shape), 1 + len(shape)
        self.alike, self._dtype = all(other == shape for other, _ in layouts), np.result_type(*{d for _, d in layouts})

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, row: int) -> Any:
        return _mapped(self.files[row]).astype(self._dtype)


def _mapped(file: Path) -> np.ndarray[Any, Any]:
    try:
        array = np.load(file, mmap_mode="r", allow_pickle=False)
    except _UNREADABLE as error:
        raise _unreadable(file, error) from None
    if not isinstance(array, np.ndarray):
        raise DataError(f"{file} holds several arrays; save one sample in each file")
    return array


class MappedArray:
    """A .npy file that is read row by row. A pickle holds only its path, so a loader's workers map it themselves."""

    def __init__(self, file: Path) -> None:
        self._file, self._array = file.absolute(), _mapped(file)
        self.shape, self.ndim, self.dtype = self._array.shape, self._array.ndim, self._array.dtype

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, row: int) -> Any:
        return self._array[row]

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedArray, (self._file,)


Array = Tensor | np.ndarray[Any, Any] | MappedArray | SampleFiles


def holds_arrays(path: Path) -> bool:
    """Return True for an array file, or a folder of .npy files with at most a few images among them."""
    if not path.is_dir():
        return path.suffix.lower() in _SUFFIXES
    try:
        files = list(itertools.islice(files_in(path), 1000))
    except OSError:
        return False
    return sum(file.suffix.lower() == ".npy" for file in files) > 10 * sum(is_image_name(file.name) for file in files)


def read_arrays(file: Path) -> dict[str, Array]:
    if file.is_dir():
        return {"x": SampleFiles(file)}
    try:
        content = _content(file)
    except CheckpointError as error:
        raise DataError(str(error)) from None
    except _UNREADABLE as error:
        raise _unreadable(file, error) from None
    if isinstance(content, list) and len(content) == 2 and getattr(content[1], "ndim", None) == 1:
        content = dict(zip("xy", content, strict=True))
    named = {str(key): value for key, value in content.items()} if isinstance(content, Mapping) else {"x": content}
    for key, array in named.items():
        numeric = isinstance(array, (np.ndarray, MappedArray)) and array.dtype.kind in "fiub"
        if not (numeric or isinstance(array, Tensor)):
            raise DataError(
                f"{key} in {file} is not a numeric array; save one array, an (x, y) pair or a dict of arrays"
            )
    return named


def _content(file: Path) -> Any:
    with file.open("rb") as handle:
        numpy_file = handle.read(6) == b"\x93NUMPY" or file.suffix.lower() in (".npy", ".npz")
    if numpy_file:
        content = np.load(file, mmap_mode="r", allow_pickle=False)
        if not isinstance(content, np.lib.npyio.NpzFile):
            return MappedArray(file)
        with content:
            return dict(content)
    if sniff(file) == "safetensors":
        read_header(file)
        return load_file(file)
    archive = open_archive(file)

    def read(value: object) -> Tensor | None:
        stored = tensor_in(archive, value)
        return None if stored is None else read_tensor(stored, f"a tensor in {file}")

    if isinstance(archive.content, (list, tuple)):
        return [read(item) for item in archive.content[:3]]
    entries = as_mapping(archive.content)
    return {key: read(value) for key, value in entries.items()} if entries else read(archive.content)


def _unreadable(file: Path, error: Exception) -> DataError:
    return DataError(f"cannot read {file} ({brief(error)[:100]}); check the path, and save plain numeric arrays")
