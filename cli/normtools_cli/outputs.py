"""Check a command's outputs before its work begins."""

from collections.abc import Sequence
from pathlib import Path

import click

from normtools import CheckpointError
from normtools_cli.options import ModelOptions, OutputOptions


def check_outputs(
    out: OutputOptions, source: ModelOptions | None, others: Sequence[str | None] = (), stats_only: bool = False
) -> None:
    """Raise an error if an output cannot be written, or would destroy something.

    `others` are the inputs besides the model. Even with --force, an output replaces only a file of its own kind.
    """
    if out.keep_format and stats_only:
        raise click.UsageError("--keep-format writes a whole checkpoint, and --stats-only a small file; give one")
    if out.output is None and out.html is None:
        return
    from normtools.formats.atomic import check_writable
    from normtools.formats.overwriting import BadOutput, check_model, check_page

    model, edits = (source.model, source.edits) if source else (None, None)
    try:
        if out.html:
            check_page(out.html.expanduser(), _paths(*others, model, edits, out.output))
        if out.output and model:
            inputs = _paths(*others, edits if out.keep_format else None)
            check_model(out.output, model, inputs, keep_format=out.keep_format, stats_only=stats_only)
    except BadOutput as error:
        raise click.UsageError(str(error)) from None
    for path in _paths(out.output, out.html):
        _require_free(path, out.force)
        check_writable(path)


def refuse_to_keep_format(out: OutputOptions, verb: str) -> None:
    if out.keep_format:
        raise click.UsageError(
            f"{verb} replaces layers, which a copy of the source cannot record; leave out --keep-format. The output "
            "then records the edits, and 'normtools recipe' gives plain torch code that makes them"
        )


def _paths(*names: str | Path | None) -> list[Path]:
    return [Path(name).expanduser() for name in names if name is not None]


def _require_free(path: Path, force: bool) -> None:
    if not force and path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise CheckpointError(f"{path} already exists; add --force to replace it")
