"""Check a command's outputs before its work begins."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from normtools_cli.options import ModelOptions, OutputOptions

if TYPE_CHECKING:
    from normtools.checkpoints.loaded_model import LoadedModel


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
    from normtools.formats.atomic import check_writable, require_free
    from normtools.formats.overwriting import BadOutput, check_model, check_page, names_a_torch_file

    model, edits = (source.model, source.edits) if source else (None, None)
    try:
        if out.html:
            check_page(out.html.expanduser(), _paths(*others, model, edits, out.output))
        if out.output and model:
            inputs = _paths(*others, edits if out.keep_format or names_a_torch_file(out.output) else None)
            check_model(out.output, model, inputs, keep_format=out.keep_format, stats_only=stats_only)
    except BadOutput as error:
        raise click.UsageError(str(error)) from None
    for path in _paths(out.output, out.html):
        if not out.force:
            require_free(path)
        check_writable(path)


def check_saving(loaded: LoadedModel, out: OutputOptions, stats_only: bool = False) -> None:
    """Raise an error if the output cannot hold the loaded model, or holds something that saving it would lose."""
    if out.output is not None:
        loaded.check_output(out.output, keep_format=out.keep_format, stats_only=stats_only)


def require_place_for_edits(out: OutputOptions, verb: str) -> None:
    """Raise a usage error if the output is of a kind that cannot record replaced layers."""
    from normtools.formats.overwriting import names_a_torch_file

    if out.keep_format:
        problem = "a copy of the source cannot record; leave out --keep-format"
    elif out.output is not None and names_a_torch_file(out.output):
        problem = "a torch file cannot record; end the output's name in .safetensors"
    else:
        return
    raise click.UsageError(
        f"{verb} replaces layers, which {problem}. The output then records the edits, and 'normtools recipe' "
        "gives plain torch code that makes them"
    )


def _paths(*names: str | Path | None) -> list[Path]:
    return [Path(name).expanduser() for name in names if name is not None]
