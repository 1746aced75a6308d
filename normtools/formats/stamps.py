"""Notice that a file has been saved again, as a trainer's last.ckpt is after each epoch."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from normtools.errors import CheckpointError

Stamps = Mapping[Path, tuple[int, int, int] | None]


def stamps_of(files: Iterable[Path]) -> Stamps:
    """Return each file's inode, size and time of change under its absolute path. None for a missing file."""
    return {file.absolute(): _stamp(file) for file in files}


def require_unchanged(stamps: Stamps) -> None:
    for file, stamp in stamps.items():
        if _stamp(file) != stamp:
            raise CheckpointError(
                f"{file} was saved again after normtools began to read it, so two versions would be mixed; "
                "work on a copy, or wait until training has ended"
            )


def _stamp(file: Path) -> tuple[int, int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
