import click

import normtools as nt
from normtools_cli.options import ModelOptions, OutputOptions, model_options, output_options
from normtools_cli.outputs import check_outputs
from normtools_cli.results import finish


@click.command("apply")
@model_options
@click.argument("stats", type=click.Path(readable=False), nargs=-1, required=True)
@output_options(saves=True, keeps_format=True)
def command(source: ModelOptions, stats: tuple[str, ...], out: OutputOptions) -> None:
    """Put statistics saved with --stats-only into their model. Several are pooled.

    \b
    Example:
      normtools apply model.safetensors night.safetensors -o night-model.safetensors
    """
    check_outputs(out, source, stats)
    from normtools_cli import inputs

    loaded = inputs.load(source)
    finish(loaded, nt.apply(loaded.model, stats), out)
