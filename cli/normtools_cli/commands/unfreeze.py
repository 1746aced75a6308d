import click

import normtools as nt
from normtools_cli.options import ModelOptions, OutputOptions, layers_option, model_options, output_options
from normtools_cli.outputs import check_outputs, check_saving, require_place_for_edits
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
    require_place_for_edits(out, "unfreeze")
    check_outputs(out, source)
    from normtools_cli import inputs

    loaded = inputs.load(source)
    check_saving(loaded, out)
    finish(loaded, nt.unfreeze(loaded.model, layers=layers), out)
