import click

import normtools as nt
from normtools_cli.options import ModelOptions, OutputOptions, layers_option, model_options, output_options
from normtools_cli.results import check_outputs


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
    check_outputs(out, source.model)
    from normtools_cli.workbench import Workbench

    bench = Workbench(source)
    bench.finish(nt.unfreeze(bench.model, layers=layers), out)
