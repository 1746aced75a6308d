"""Check a command's outputs before its work begins."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import click

from normtools.errors import CheckpointError
from normtools.formats.atomic import check_writable
from normtools.formats.checkpoint import Checkpoint, open_checkpoint, require_no_weights, require_only_weights
from normtools.formats.listing import is_image_name
from normtools.formats.locate import WEIGHTS, locate, names_a_folder, require_not_outranked
from normtools_cli.options import ModelOptions, OutputOptions

_DATA_SUFFIXES = (".npy", ".npz", ".tar", ".gz", ".tgz", ".bz2", ".xz")


def check_outputs(
    out: OutputOptions, source: ModelOptions | None, others: Iterable[str | None] = (), stats_only: bool = False
) -> None:
    """`others` are the inputs besides the model. Even with --force, an output replaces only one of its own kind."""
    inputs = [Path(path).expanduser() for path in others if path]
    if out.html:
        models = [source.model, source.edits] if source else []
        _check_page(out.html.expanduser(), [*inputs, *(Path(p).expanduser() for p in (*models, out.output) if p)])
    if out.output and source:
        _check_model(out, source, inputs, stats_only)
    for path in (Path(path).expanduser() for path in (out.output, out.html) if path is not None):
        if not out.force and path.exists() and not (path.is_dir() and not any(path.iterdir())):
            raise CheckpointError(f"{path} already exists; add --force to replace it")
        check_writable(path)


def refuse_to_keep_format(out: OutputOptions, verb: str) -> None:
    if out.keep_format:
        raise click.UsageError(
            f"{verb} replaces layers, which a copy of the source cannot record; leave out --keep-format. The output "
            "then records the edits, and 'normtools recipe' gives plain torch code that makes them"
        )


def _check_page(page: Path, inputs: list[Path]) -> None:
    other_kind = False
    if page.is_file() and page.suffix.lower() not in (".html", ".htm"):
        with suppress(OSError), page.open("rb") as file:
            other_kind = not file.read(9).lower().startswith((b"<!doctype", b"<html")) and file.tell() > 0
    if other_kind or any(_same(page, path) for path in inputs):
        raise click.UsageError(f"--html {page} would overwrite a model or another file; give the page its own name")


def _check_model(out: OutputOptions, source: ModelOptions, inputs: list[Path], stats_only: bool) -> None:
    if out.keep_format and stats_only:
        raise click.UsageError("--keep-format writes a whole checkpoint, and --stats-only a small file; give one")
    target = Path(out.output or "").expanduser()
    if out.keep_format:
        if (original := locate(source.model)) is None:
            raise click.UsageError(f"{source.model} is no file or folder whose format can be kept; drop --keep-format")
        require_not_outranked(target, original.name)
        inputs = [*inputs, Path(source.edits).expanduser()] if source.edits else inputs
    target = target / WEIGHTS if names_a_folder(target) else target
    if not target.is_file():
        return
    if _is_data(target) or any(_same(target, path) for path in inputs):
        raise click.UsageError(f"-o {out.output} would overwrite an input of another kind; give it its own name")
    if stats_only:
        require_no_weights(target)
    with suppress(CheckpointError):  # Loading will say what is wrong with the source.
        _spare_source(out, target, open_checkpoint(locate(source.model) or target.parent))
    if not out.keep_format:
        require_only_weights(target)


def _spare_source(out: OutputOptions, target: Path, checkpoint: Checkpoint) -> None:
    beside = target.suffix == ".json" and _within(target, checkpoint.path.parent)
    shard = checkpoint.path not in checkpoint.files and any(_same(target, file) for file in checkpoint.files)
    if beside or shard:
        raise click.UsageError(f"-o {out.output} would overwrite a part of the model; name another file")
    if checkpoint.is_torch and not out.keep_format and _same(target, checkpoint.path):
        raise click.UsageError(
            f"-o {out.output} would turn a torch file into safetensors, and lose all else in it; "
            "add --keep-format, or name another file"
        )


def _is_data(path: Path) -> bool:
    """A list or a pattern may lead to any such file."""
    checkpoint = path.name.lower().endswith((".pth.tar", ".pt.tar"))
    return path.is_file() and not checkpoint and (is_image_name(path.name) or path.suffix.lower() in _DATA_SUFFIXES)


def _same(a: Path, b: Path) -> bool:
    return os.path.realpath(a) == os.path.realpath(b) or (a.exists() and b.exists() and a.samefile(b))


def _within(path: Path, folder: Path) -> bool:
    return any(Path(resolve(path)).is_relative_to(resolve(folder)) for resolve in (os.path.realpath, os.path.abspath))
