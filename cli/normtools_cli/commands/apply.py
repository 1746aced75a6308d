import glob
import os

import click

import normtools as nt
from normtools_cli.options import ModelOptions, OutputOptions, model_options, output_options
from normtools_cli.outputs import check_outputs, check_saving
from normtools_cli.results import finish


@click.command("apply")
@model_options
@click.argument("stats", type=click.Path(readable=False), nargs=-1, required=True)
@click.option("--other-weights", is_flag=True, help="Accept statistics that were measured with other weights.")
@output_options(saves=True, keeps_format=True)
def command(source: ModelOptions, stats: tuple[str, ...], other_weights: bool, out: OutputOptions) -> None:
    """Put statistics saved with --stats-only into their model. Several are pooled.

    \b
    Example:
      normtools apply model.safetensors night.safetensors -o night-model.safetensors
    """
    stats = tuple(file for pattern in stats for file in _expanded(pattern))
    check_outputs(out, source, stats)
    from normtools_cli import inputs

    loaded = inputs.load(source)
    check_saving(loaded, out)
    finish(loaded, nt.apply(loaded.model, stats, other_weights=other_weights), out)


def _expanded(pattern: str) -> list[str]:
    """Return the files that match a wildcard, which the shells of Windows leave to the program."""
    matches = [] if os.path.exists(pattern) else sorted(glob.glob(os.path.expanduser(pattern)))
    return matches or [pattern]
