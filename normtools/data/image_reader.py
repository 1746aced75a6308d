"""Decode a dataset's image files, and tell the user which are unreadable or may be misread."""

import hashlib
import math
import re
import statistics
import sys
import warnings
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import numpy as np

from normtools.data.bit_depth import Scale, ValueRange, White, choose_scale, loses_low_bits, misfits, value_range
from normtools.data.picture_files import Picture, in_mode, open_image
from normtools.data.prefetch import prefetched
from normtools.data.progress import progress_bar
from normtools.data.samples import Guess
from normtools.data.transforms import Transform
from normtools.errors import DataError, capitalised, count, some, warn

_MOST_NAMED = 20
_MOST_UNREADABLE = 0.1
_ALWAYS_SKIPPED = 2
_OBJECT_BYTES = 2048  # What Python needs to hold one decoded image, besides its pixels.


class _Facts(NamedTuple):
    """What decoding showed about a readable image.

    Attributes:
        value_range: Only for float and 16-bit greyscale images.
        dark_colour: It is 16-bit colour, and uses few of the upper 8 bits, which are all that Pillow keeps.
        side: Its shorter side.
    """

    digest: bytes
    value_range: ValueRange | None
    several_pages: bool
    dark_colour: bool
    side: int

    @property
    def is_ordinary(self) -> bool:
        return not (self.value_range or self.several_pages or self.dark_colour)


class _Decoded(NamedTuple):
    """`facts` is None for an unreadable file. `image` is the resized image, if one was made."""

    facts: _Facts | None
    image: Any = None


class ImageReader:
    """Reads the first `wanted` readable files in `order`. A row is a file's position in `pictures`.

    Every file is checked when it is decoded. Some questions need the whole dataset: whether over a tenth is
    unreadable, and which value is white in float images. Once a file raises such a question, `check_all` answers it.

    Attributes:
        rows: The rows of the dataset, in `order`. None until `check_all` has run.
        digests: The content hashes of the readable files met so far.
        guesses: How `check_all` has decided to read unusual files.
    """

    def __init__(
        self,
        pictures: list[Picture],
        order: list[int],
        wanted: int,
        transform: Transform,
        white: White,
        progress: bool,
    ) -> None:
        self._pictures, self.order, self.wanted = pictures, order, wanted
        self.transform, self._white, self._progress = transform, white, progress
        self.rows: list[int] | None = None
        self.digests: set[Hashable] = set()
        self._readable: dict[int, _Facts] = {}
        self._unreadable: set[int] = set()
        self._scale: Scale | None = None
        self._remarks: list[str] = []
        self.guesses: list[Guess] = []

    @property
    def notes(self) -> list[str]:
        skipped = [self._skipped(self._unreadable)] if self._unreadable else []
        return [f"{capitalised(text)}." for text in (*skipped, *self._remarks)]

    @property
    def usual_side(self) -> float:
        """The median shorter side of the readable images met so far."""
        return statistics.median([facts.side for facts in self._readable.values()] or [math.inf])

    def read(self, rows: Sequence[int], wanted: int, ahead_bytes: int) -> Generator[tuple[int, Any], None, None]:
        """Yield the row and resized image of the first `wanted` readable files among `rows`."""
        with closing(self._decode_until(self._resized, rows, wanted, ahead_bytes)) as results:
            for row, (facts, image) in results:
                is_new = self._record(row, facts)
                if self.rows is None and (self._too_many_unreadable() or (facts and not facts.is_ordinary)):
                    self.check_all()
                if facts is not None:
                    yield row, self._resized(row).image if image is None else image
                elif is_new and len(self._unreadable) <= _MOST_NAMED:
                    warn(self._skipped({row}))

    def check_all(self) -> None:
        """Check the files that have not been met yet. Then settle `rows` and the scale, and warn or raise."""
        if self.rows is not None:
            return
        known = self._unreadable.copy()
        unseen = [row for row in self.order if row not in self._readable and row not in known]
        missing = self.wanted - len(self._readable)
        checks = self._decode_until(self._checked, unseen, missing, sys.maxsize)
        with closing(checks), progress_bar(self._progress, "Checking images", missing) as bar:
            for row, (facts, _) in checks:
                self._record(row, facts)
                bar.update(facts is not None)
        if self._too_many_unreadable():
            raise DataError(
                f"{len(self._unreadable)} of {len(self._readable) + len(self._unreadable)} images are unreadable "
                f"({some(self._names(self._unreadable))}); repair or remove them"
            )
        self._settle_scale()
        self._guess_about_lost_values()
        self.rows = [row for row in self.order if row in self._readable]
        if new := self._unreadable - known:
            warn(self._skipped(new))

    def _decode_until(
        self, decode: Callable[[int], _Decoded], rows: Sequence[int], wanted: int, ahead_bytes: int
    ) -> Generator[tuple[int, _Decoded], None, None]:
        """Decode rows in threads until `wanted` were readable. No later file is opened."""
        start = 0
        while part := rows[start : start + wanted]:
            start += len(part)
            with _without_pillow_warnings(), closing(prefetched(decode, part, ahead_bytes, self._nbytes)) as results:
                for row, decoded in zip(part, results, strict=True):
                    wanted -= decoded.facts is not None
                    yield row, decoded

    def _checked(self, row: int) -> _Decoded:
        return _Decoded(_decode(self._pictures[row], quickly=True).facts)

    def _resized(self, row: int) -> _Decoded:
        """Decode and resize a file. A float or 16-bit image is left out until its scale is known."""
        facts, image = _decode(self._pictures[row], quickly=False)
        if facts is None or (facts.value_range and self._scale is None):
            return _Decoded(facts)
        try:
            return _Decoded(facts, self.transform.resize(in_mode(image, self.transform.mode, self._scale or Scale())))
        except (OSError, ValueError) as error:
            raise DataError(f"cannot convert {self._pictures[row].name} ({error}); remove it and try again") from None

    def _nbytes(self, decoded: _Decoded) -> int:
        return _OBJECT_BYTES + (0 if decoded.image is None else self.transform.nbytes(decoded.image))

    def _record(self, row: int, facts: _Facts | None) -> bool:
        """Remember what a file turned out to be. Return True if it had not been met before."""
        is_new = row not in self._readable and row not in self._unreadable
        if facts is not None:
            self._readable[row] = facts
            self.digests.add(facts.digest)
        elif row in self._readable:
            raise DataError(f"cannot decode {self._pictures[row].name} any more; remove it and try again")
        else:
            self._unreadable.add(row)
        return is_new

    def _too_many_unreadable(self) -> bool:
        bad = len(self._unreadable)
        return bad > max(_ALWAYS_SKIPPED, _MOST_UNREADABLE * (bad + len(self._readable))) or bad == len(self._pictures)

    def _settle_scale(self) -> None:
        """Decide which value is white in float and 16-bit images."""
        ranges = [facts.value_range for facts in self._readable.values() if facts.value_range]
        scale = self._scale = choose_scale(ranges, self._white)
        whites = sorted(set(map(scale.white, ranges)))
        self._remarks = [f"float or 16-bit pixels were read with white at {white:g}" for white in whites]
        if self._white.given is None:
            remedy = "give the value of white, such as 4095 for 12 bits (pixel_max= in Python)"
            self.guesses += [Guess(f"--pixel-max {white:g}", remedy) for white in whites]
        for problem in misfits(ranges, scale) if self._white.given else ():
            warn(problem)
            self._remarks.append(problem)

    def _guess_about_lost_values(self) -> None:
        """Note the files of which Pillow gives only a part, which may or may not be the picture."""
        if paged := self._names({row for row, facts in self._readable.items() if facts.several_pages}):
            self._remarks.append(f"only the first page of {some(paged)} was read")
            remedy = "split the pages into files, or save volumes as .npy"
            self.guesses.append(Guess(f"that the first page of {some(paged)} is the picture", remedy))
        if all(facts.dark_colour for facts in self._readable.values()):
            remedy = "save 12-bit colour as .npy files, and give --pixel-max (pixel_max= in Python)"
            self.guesses.append(Guess("that the dark 16-bit colour images use all their bits", remedy))

    def _names(self, rows: set[int]) -> list[str]:
        return sorted(self._pictures[row].name for row in rows)

    def _skipped(self, rows: set[int]) -> str:
        return f"skipped {count(len(rows), 'unreadable image')}: {some(self._names(rows), _MOST_NAMED)}"


def _decode(picture: Picture, *, quickly: bool) -> _Decoded:
    """Decode a file. `quickly` gives a JPEG at an eighth of its size, which shows the same faults."""
    try:
        raw = picture.read()
        image = open_image(picture.name, raw)
        truncated, pages = loses_low_bits(image), image.format == "TIFF" and getattr(image, "is_animated", False)
        side = min(image.size)
        if quickly:
            image.draft(None, (1, 1))
        image.load()
    except (DataError, MemoryError):
        raise
    except Exception:  # Pillow's decoders raise many types.
        return _Decoded(None)
    dark = truncated and int(np.asarray(image.convert("RGB")).max()) < 64
    digest = hashlib.blake2b(raw, digest_size=12).digest()
    return _Decoded(_Facts(digest, value_range(image), pages, dark, side), image)


@contextmanager
def _without_pillow_warnings() -> Iterator[None]:
    """Hide Pillow's warnings about large images and odd EXIF, both of which are handled here.

    catch_warnings cannot span a generator, since the caller's own such blocks would end out of order.
    """
    filters: Any = warnings.filters
    entry = ("ignore", None, Warning, re.compile("PIL"), 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        if entry in filters:
            filters.remove(entry)
