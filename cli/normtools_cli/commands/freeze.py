import click

import normtools as nt
from normtools_cli.options import ModelOptions, OutputOptions, layers_option, model_options, output_options
from normtools_cli.outputs import check_outputs, check_saving, require_place_for_edits
from normtools_cli.results import finish


@click.command("freeze")
@model_options
@layers_option
@click.option("--parameters", is_flag=True, help="Also stop the gradients of weights and biases.")
@output_options(saves=True)
def command(source: ModelOptions, layers: tuple[str, ...] | None, parameters: bool, out: OutputOptions) -> None:
    """Fix BatchNorm statistics, also in train mode.

    \b
    Example:
      normtools freeze model.safetensors -o frozen.safetensors
    """
    require_place_for_edits(out, "freeze")
    check_outputs(out, source)
    from normtools_cli import inputs

    loaded = inputs.load(source)
    check_saving(loaded, out)
    finish(loaded, nt.freeze(loaded.model, layers=layers, parameters=parameters), out)
