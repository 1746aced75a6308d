import click

import normtools as nt
from normtools_cli.options import ModelOptions, OutputOptions, layers_option, model_options, output_options
from normtools_cli.outputs import check_outputs, refuse_to_keep_format
from normtools_cli.results import finish


@click.command("unfreeze")
@model_options
@layers_option
@output_options(saves=True)
def command(source: ModelOptions, layers: tuple[str, ...] | None, out: OutputOptions) -> None:
    """Let frozen BatchNorm layers learn again.

    \b
    Example:
      normtools unfreeze frozen.safetensors -o model.safetensors
    """
    refuse_to_keep_format(out, "unfreeze")
    check_outputs(out, source)
    from normtools_cli import inputs

    loaded = inputs.load(source)
    finish(loaded, nt.unfreeze(loaded.model, layers=layers), out)
