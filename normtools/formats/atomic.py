"""Write files and folders atomically: a failed write leaves the old content."""

import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from normtools.errors import CheckpointError, brief

_SCRATCH = ".normtools-"


def require_free(path: Path) -> None:
    """Raise CheckpointError if `path` is a file, or a folder that holds anything."""
    taken = any(not entry.name.startswith(_SCRATCH) for entry in path.iterdir()) if path.is_dir() else path.exists()
    if taken:
        raise CheckpointError(f"{path} already exists; add --force to replace it")


def check_writable(path: Path) -> None:
    """Raise CheckpointError if `path` cannot be written, so that a command fails before its long work."""
    with _staging(path):
        pass


@contextmanager
def atomic(path: Path, overwrite: bool = True) -> Iterator[Path]:
    """Yield a scratch path. The file or folder of files made there replaces `path` if the block succeeds.

    Without `overwrite`, the path must still be free at that moment.
    """
    with _staging(path) as (scratch, target):
        yield scratch
        # Smallest first, so that in an existing folder the weights are the last to change.
        files = sorted(scratch.iterdir(), key=os.path.getsize) if scratch.is_dir() else [scratch]
        moves = {file: target / file.name if scratch.is_dir() else target for file in files}
        blank = scratch.with_name("blank")
        blank.touch()  # Has the mode that the umask gives; safetensors would leave 0600.
        for file, final in moves.items():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
            shutil.copymode(final if final.exists() else blank, file)
        if not overwrite:
            require_free(path)
        for source, final in (moves if target.exists() else {scratch: target}).items():
            try:
                os.replace(source, final)
            except PermissionError as error:  # Windows replaces no file that is open or mapped.
                raise CheckpointError(
                    f"cannot replace {final}: {error.strerror}; close whatever has it open, or choose another output"
                ) from None


def write_text(path: Path, text: str, overwrite: bool = True) -> None:
    with atomic(path, overwrite) as scratch:
        scratch.write_text(text, encoding="utf-8")


@contextmanager
def _staging(path: Path) -> Iterator[tuple[Path, Path]]:
    """Yield a path in a scratch folder beside the target, and the target with its links resolved."""
    target = Path(os.path.realpath(path))  # Write through a link rather than over it.
    try:
        links = [entry for entry in (target.iterdir() if target.is_dir() else [path]) if entry.is_symlink()]
        if any(Path(os.path.realpath(link)).parent.name == "blobs" for link in links):
            raise CheckpointError(
                f"{path} links into a model hub's cache, which must not change; choose another output"
            )
        if target.exists() and not (target.is_file() or target.is_dir()):
            raise CheckpointError(f"{path} is not a regular file; choose another output")
        # Not mkdtemp: on Windows it retries for ever in an unwritable folder, and its mode of 0o700 becomes an
        # owner-only ACL that the output would keep.
        folder = (target if target.is_dir() else target.parent) / (_SCRATCH + secrets.token_hex(8))
        folder.mkdir(0o777 if sys.platform == "win32" else 0o700)
        try:
            yield folder / "new", target
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise CheckpointError(
            f"cannot write {path}: {error.strerror or brief(error)}; "
            "choose a folder that exists, is writable and has free space"
        ) from None
