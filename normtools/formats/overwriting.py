"""Tell beforehand whether an output is misnamed, or would destroy a file of another kind."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from normtools.errors import CheckpointError
from normtools.formats.checkpoint import open_checkpoint, require_no_weights
from normtools.formats.listing import is_image_name
from normtools.formats.locate import WEIGHTS, Source, locate, names_a_folder, require_not_outranked
from normtools.formats.sniff import container_kind, sniff

_DATA_SUFFIXES = (".npy", ".npz", ".tar", ".gz", ".tgz", ".bz2", ".xz")
_TORCH_ENDINGS = (".pt", ".pth", ".ckpt", ".bin", ".pth.tar", ".pt.tar")


class BadOutput(CheckpointError):
    """The output is misnamed, as opposed to unwritable."""


def names_a_torch_file(path: Source) -> bool:
    return not names_a_folder(path) and os.fspath(path).lower().endswith(_TORCH_ENDINGS)


def check_name(path: Source, *, stats_only: bool = False, original: Path | None = None) -> None:
    """Raise BadOutput unless the output's name says what will be in it. `original` is the file that it is to copy."""
    suffix, as_torch = Path(path).suffix.lower(), names_a_torch_file(path)
    if stats_only and (as_torch or names_a_folder(path)):
        raise BadOutput(f"{path} cannot hold statistics alone; give a file name that ends in .safetensors")
    if original:
        _require_copyable(original)
    if not suffix or names_a_folder(path):
        return
    if not (as_torch or suffix == ".safetensors"):
        if original is None or suffix != original.suffix.lower():
            raise BadOutput(
                f"normtools does not write {suffix} files; end the name in .safetensors, .pt, .pth or .ckpt, "
                "or in a slash for a folder"
            )
    elif original and sniff(original) == ("safetensors" if as_torch else "torch"):
        kind, ending = ("safetensors", ".safetensors") if as_torch else ("a torch file", ".pt, .pth or .ckpt")
        raise BadOutput(
            f"a copy of {original} is {kind}, which {path} does not say; end the name in {ending}, "
            "or save without --keep-format (like= in Python)"
        )


def _require_copyable(original: Path) -> None:
    if kind := container_kind(original):
        raise BadOutput(
            f"{original} is {kind}, which normtools reads but does not write; "
            "save to a .safetensors or .pt file, without --keep-format (like= in Python)"
        )


def check_page(page: Path, inputs: Sequence[Path]) -> None:
    """Raise BadOutput if the HTML page would replace an input, or a file that is not HTML."""
    other_kind = False
    if page.is_file() and page.suffix.lower() not in (".html", ".htm"):
        with suppress(OSError), page.open("rb") as file:
            other_kind = not file.read(9).lower().startswith((b"<!doctype", b"<html")) and file.tell() > 0
    if other_kind or any(_same(page, path) for path in inputs):
        raise BadOutput(f"--html {page} would overwrite a model or another file; give the page its own name")


def check_model(output: str, source: str, inputs: Sequence[Path], *, keep_format: bool, stats_only: bool) -> None:
    """Raise an error if the output is misnamed, or would destroy data, a part of `source` or one of the `inputs`."""
    target, original = Path(output).expanduser(), locate(source) if keep_format else None
    if original:
        _require_copyable(original)
        require_not_outranked(target, original.name)
    elif keep_format:
        raise BadOutput(f"{source} is no file or folder whose format can be kept; drop --keep-format")
    target = target / WEIGHTS if names_a_folder(target) else target
    if target.is_file():
        if _is_data(target) or any(_same(target, path) for path in inputs):
            raise BadOutput(f"-o {output} would overwrite an input of another kind; give it its own name")
        if stats_only:
            require_no_weights(target)
        if _is_part(target, source):
            raise BadOutput(f"-o {output} would overwrite a part of the model; name another file")
    check_name(output, stats_only=stats_only, original=original)


def replaces(output: str, source: str, keep_format: bool) -> bool:
    """Return True if the output would take the place of the source's weights. Each may be a file or its folder."""
    target, given = Path(output).expanduser(), Path(source).expanduser()
    if not given.exists() or (weights := locate(source)) is None:
        return False
    written = target / (weights.name if keep_format else WEIGHTS) if target.is_dir() else target
    # In a folder, a new model.safetensors also outranks weights of another name.
    return _same(written, weights) or (given.is_dir() and _same(written, given / WEIGHTS))


def _is_part(target: Path, source: str) -> bool:
    """Return True if the target is one of the source's shards, or a JSON file in its folder."""
    try:
        checkpoint = open_checkpoint(locate(source) or target.parent)
    except CheckpointError:  # Loading will say what is wrong with the source.
        return False
    if target.suffix == ".json" and _within(target, checkpoint.path.parent):
        return True
    return checkpoint.path not in checkpoint.files and any(_same(target, file) for file in checkpoint.files)


def _is_data(path: Path) -> bool:
    """Return True for an image, array or tar file, which a list or a glob in --data may lead to."""
    checkpoint = path.name.lower().endswith((".pth.tar", ".pt.tar"))
    return path.is_file() and not checkpoint and (is_image_name(path.name) or path.suffix.lower() in _DATA_SUFFIXES)


def _same(a: Path, b: Path) -> bool:
    return os.path.realpath(a) == os.path.realpath(b) or (a.exists() and b.exists() and a.samefile(b))


def _within(path: Path, folder: Path) -> bool:
    return any(Path(resolve(path)).is_relative_to(resolve(folder)) for resolve in (os.path.realpath, os.path.abspath))
