"""Decode a list of image files. They are checked either beforehand or as they are met."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from normtools.data.depth import Scale, choose_scale
from normtools.data.picture_files import Picture, in_mode, open_image
from normtools.data.prefetch import prefetched
from normtools.data.progress import progress_bar
from normtools.data.survey import MOST_NAMED, Checked, Survey, check
from normtools.data.transforms import Transform
from normtools.errors import DataError, warn

_CHECKED_AHEAD = 256
_OBJECT_BYTES = 2048  # What Python needs to hold one decoded image, besides its pixels.


class _Decoded(NamedTuple):
    """`image` is None for an unreadable file, and for a float image before the scale is known."""

    image: Any
    checked: Checked | None = None


@dataclass
class Decoder:
    """Files are known by their place in `pictures`.

    Attributes:
        queue: All of them, in random order. The dataset is the first `wanted` that are readable, over all ranks.
        lazy: Check each file when it is decoded. Otherwise, call `check_all` first.
    """

    pictures: list[Picture]
    queue: list[int]
    wanted: int
    transform: Transform
    pixel_max: float | None
    lazy: bool
    progress: bool
    survey: Survey = field(default_factory=Survey)
    _scale: Scale | None = None

    def check_all(self) -> None:
        """This settles the scale of float images too."""
        found, checks = Survey(), prefetched(self._check, self.queue, _CHECKED_AHEAD)
        with closing(checks), progress_bar(self.progress, "Checking images", self.wanted) as bar:
            for row, checked in zip(self.queue, checks, strict=True):
                self._record(row, checked)
                if checked is not None:
                    found.good[row] = checked
                    bar.update()
                if len(found.good) == self.wanted:
                    break
        self._scale = found.depth(self.pixel_max)[0]

    def resized(self, rows: Sequence[int], ahead: int) -> Generator[tuple[int, Any], None, None]:
        """Each row with its image, which is None if it is unreadable. Those decoded early may take `ahead` bytes."""
        with closing(prefetched(self._decode, rows, ahead, self._bytes)) as results:
            for row, (image, checked) in zip(rows, results, strict=True):
                if self.lazy:
                    self._record(row, checked)
                if image is None and checked is not None:
                    if self._scale is None:  # One scale serves all float images, so every file is checked after all.
                        self.check_all()
                    image = self._decode(row).image
                yield row, image

    def _record(self, row: int, checked: Checked | None) -> None:
        if checked is not None:
            self.survey.good[row] = checked
        elif row not in self.survey.bad:
            name = self.survey.bad[row] = self.pictures[row].name
            if self.lazy:
                self.survey.require_readable(so_far=True)
                if len(self.survey.bad) <= MOST_NAMED:
                    warn(f"skipped 1 unreadable image: {name}")

    def _check(self, row: int) -> Checked | None:
        found = check(self.pictures[row], quickly=True)
        return found[0] if found else None

    def _decode(self, row: int) -> _Decoded:
        """Runs in threads."""
        picture, mode, settled = self.pictures[row], self.transform.mode, self._scale
        scale = settled or choose_scale([], self.pixel_max)[0]
        if not self.lazy:
            try:
                return _Decoded(self.transform.resize(in_mode(open_image(picture.name, picture.read()), mode, scale)))
            except (OSError, ValueError) as error:
                raise DataError(f"cannot decode {picture.name} ({error}); remove it and try again") from None
        if not (found := check(picture, quickly=False)):
            return _Decoded(None)
        checked, image = found
        if image.mode == "F" and settled is None and self.pixel_max is None:
            return _Decoded(None, checked)
        return _Decoded(self.transform.resize(in_mode(image, mode, scale)), checked)

    def _bytes(self, decoded: _Decoded) -> int:
        return _OBJECT_BYTES + (0 if decoded.image is None else self.transform.nbytes(decoded.image))
