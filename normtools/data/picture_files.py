"""Find image files in folders, tar shards and lists, and decode them."""

import glob
import io
import os
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from PIL import ExifTags, Image

from normtools.data.bit_depth import Scale, is_deep
from normtools.errors import DataError, brief
from normtools.formats.listing import IMAGE_SUFFIXES, LISTING_SUFFIXES, decode, is_image_name, read_listing
from normtools.formats.locate import Source

MAX_PIXELS = 170_000_000
MAX_MEMBER_BYTES = 2**30
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# By content, but never a format such as EPS, for which Pillow would run another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")

_TURNS = {  # By EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Picture(NamedTuple):
    """An image file, or a member of a tar.

    Attributes:
        classes: Texts that may be its label, the likeliest first.
        content: Its offset and size in a plain tar, or its bytes from a compressed one.
        by_folder: Its classes are names of folders.
    """

    name: str
    path: Path
    classes: tuple[str, ...] = ()
    content: tuple[int, int] | bytes | None = None
    by_folder: bool = True

    def read(self) -> bytes:
        if isinstance(self.content, bytes):
            return self.content
        if not self.path.is_file():
            raise FileNotFoundError("no such file")
        offset, size = self.content or (0, -1)
        with self.path.open("rb") as file:
            file.seek(offset)
            return file.read(size)


def find_pictures(sources: Source | Sequence[Source]) -> tuple[list[Picture], str | None]:
    """The pictures in a stable order, and why a listing gave no labels."""
    sources = [sources] if isinstance(sources, (str, os.PathLike)) else sources
    pictures: list[Picture] = []
    problem = None
    for source in sources:
        given = Path(source).expanduser()
        matches = [given] if os.path.lexists(given) else sorted(map(Path, glob.glob(str(given), recursive=True)))
        if not matches:
            raise DataError(f"{source} does not exist; give an image folder, tar shards or a list of paths")
        for path in matches:
            try:
                if path.is_dir():
                    pictures += _in_folder(path)
                elif path.name.lower().endswith(_TAR_SUFFIXES):
                    pictures += _in_tar(path)
                elif path.suffix.lower() in LISTING_SUFFIXES:
                    paths, cells, problem = read_listing(path)
                    pictures += [
                        Picture(str(p), p, own or (p.parent.name,), by_folder=not own)
                        for p, own in zip(paths, cells, strict=True)
                    ]
                elif is_image_name(path.name):
                    pictures.append(Picture(str(path), path, (path.parent.name,)))
            except (OSError, EOFError, tarfile.TarError) as error:
                raise DataError(
                    f"cannot read {path} ({brief(error)}); check its permissions or copy it again"
                ) from None
    if not pictures:
        kinds = ", ".join(IMAGE_SUFFIXES[:5])
        raise DataError(
            f"found no images in {', '.join(map(str, sources))}; give a folder, tar or list with {kinds} files. "
            "For a folder of .npy files, use nt.arrays"
        )
    return pictures, problem


def _wanted(parts: Sequence[str]) -> bool:
    """Return False for a path through hidden files or folders, such as operating systems leave around."""
    return not any((part.startswith(".") and part not in (".", "..")) or part == "__MACOSX" for part in parts)


def class_folders(parts: Sequence[str]) -> tuple[str, ...]:
    """Return the folders that may name a file's class: the topmost, and the one around the file."""
    return (parts[0], parts[-2]) if len(parts) > 1 else ()


def files_in(root: Path) -> Iterator[Path]:
    """Yield the visible files under a folder in a stable order, following each link to a folder once."""

    def fail(error: OSError) -> None:
        raise error

    seen, top = set(), root.resolve()
    for folder, children, names in os.walk(root, onerror=fail, followlinks=True):
        real = Path(folder).resolve()
        # A link to somewhere inside is read under its real name; a link to a parent would be a loop.
        detour = (
            folder != str(root) and os.path.islink(folder) and (real.is_relative_to(top) or top.is_relative_to(real))
        )
        if real in seen or (detour and _wanted(Path(os.path.relpath(real, top)).parts)):
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(child for child in children if _wanted([child]))
        parent = Path(folder)
        yield from (parent / name for name in sorted(names) if _wanted([name]))


def _in_folder(root: Path) -> list[Picture]:
    files = list(files_in(root))
    depth = len(root.parts)
    pictures = [Picture(str(f), f, class_folders(f.parts[depth:])) for f in files if is_image_name(f.name)]
    return pictures or [p for file in files if file.name.lower().endswith(_TAR_SUFFIXES) for p in _in_tar(file)]


def _in_tar(path: Path) -> Iterator[Picture]:
    """Yield a tar's images without extracting it. A WebDataset `.cls` file labels the image with its stem."""
    found, labels = [], {}
    with tarfile.open(path) as tar:
        seekable = isinstance(tar.fileobj, io.BufferedReader)
        for member in tar:
            name = PurePosixPath(member.name)
            if not member.isfile() or not _wanted(name.parts) or not (file := tar.extractfile(member)):
                continue
            if name.suffix == ".cls":
                labels[name.with_suffix("")] = decode(file.read(256)).strip()
            elif is_image_name(name.name):
                if member.size > MAX_MEMBER_BYTES:
                    raise DataError(f"{name} in {path} is over the limit of {MAX_MEMBER_BYTES:,} bytes; remove it")
                found.append((name, (member.offset_data, member.size) if seekable else file.read()))
    for name, content in found:
        label = labels.get(name.with_suffix(""))
        yield Picture(f"{path}:{name}", path, (label,) if label else class_folders(name.parts), content, not label)


def open_image(name: str, raw: bytes) -> Image.Image:
    too_large = DataError(f"{name} is over the limit of {MAX_PIXELS:,} pixels; shrink or remove it")
    Image.init()
    try:
        image = Image.open(io.BytesIO(raw), formats=[kind for kind in _FORMATS if kind in Image.OPEN])
    except Image.DecompressionBombError:
        raise too_large from None
    if image.width * image.height > MAX_PIXELS:
        raise too_large
    return image


def in_mode(image: Image.Image, mode: str, scale: Scale) -> Image.Image:
    """Return the image upright and in this Pillow mode, with 8 bits in each channel."""
    image = upright(image)
    if is_deep(image):  # convert() would clip these to white.
        image = scale.to_8_bits(image)
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)


def upright(image: Image.Image) -> Image.Image:
    """Apply the EXIF rotation. Pillow's exif_transpose fails on any other tag that a camera wrote badly."""
    image.load()  # This turns a TIFF, and drops its tag.
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged EXIF fails in many ways.
        turn = None
    return image if turn is None else image.transpose(turn)
